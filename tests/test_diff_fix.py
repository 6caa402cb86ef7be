import json
import subprocess

import pytest

import pcietopo
from fixtures.parts import (
    DIRECT,
    REDIRECT,
    RR,
    RTX_3090,
    RTX_4090,
    aer,
    gpu,
    nvme,
    port,
    radeon,
    root_port,
    switch,
)
from tests.support import lspci, prose, run, with_driver

A, B, C = (0xA0 << 56 | number for number in (1, 2, 3))


def kinds(old, new):
    return [(change.kind, change.new) for change in pcietopo.diff(old, new).changes]


def slots(*cards, **options):
    return [root_port(*filter(None, [card]), slot=n, **options) for n, card in enumerate(cards, 1)]


def test_idle_speed_and_renumbering_are_no_change(tree):
    old = tree(root_port(nvme()), root_port(switch(gpu(idle_gen=1), gpu())))
    new = tree(root_port(switch(nvme())), root_port(switch(gpu(), gpu(idle_gen=2))))
    result = run("diff", old, new)
    assert (result.exit_code, "No change." in result.output) == (0, True)


def test_what_only_one_side_read_is_no_change(tree, saved):
    parts = root_port(switch(gpu(RTX_4090), port(gpu(RTX_4090), target_gen=2), acs=REDIRECT))
    folder = tree(parts, iommu="identity")
    views = [pcietopo.load(path) for path in (folder, tree(parts, root=False, iommu="identity"))]
    views += [pcietopo.load(saved(lspci(folder, flags))) for flags in ("-nn", "-tvnn", "-vvvnn")]
    views.append(with_driver(views[0]))
    assert [kinds(old, new) for old in views for new in views] == [[]] * 36


@pytest.mark.parametrize(
    ("new", "expected", "said"),
    [
        (slots(gpu(serial=A), gpu(serial=B), gpu(serial=C)), ["added"], "slot 3) is new"),
        (slots(gpu(serial=A), None, None), ["lost"], "slot 2)"),
        (slots(gpu(serial=A), gpu(fault="all-ones"), None), ["lost"], "fallen off"),
        (slots(gpu(serial=A), None, gpu(serial=B)), ["moved"], "slot 3) has moved here"),
        (slots(gpu(serial=B), gpu(serial=A), None), ["moved"] * 2, "it was GPU 1"),
        (slots(gpu(serial=A), gpu(serial=C), None), ["replaced"], "another card of that model"),
        (slots(gpu(serial=A), gpu(serial=B, lanes=8), None), ["link"], "from x16 to x8"),
        (slots(gpu(serial=A), gpu(serial=B), None, target_gen=3), ["link"] * 2, "Gen4 to Gen3"),
    ],
)
def test_cards_and_links(machine, new, expected, said):
    report = pcietopo.diff(machine(*slots(gpu(serial=A), gpu(serial=B), None)), machine(*new))
    assert ([change.kind for change in report.changes], report.exit_code) == (expected, 1)
    assert said in report.changes[0].message


def test_a_card_that_drops_out_renumbers_the_rest_and_is_the_only_change(machine):
    old, new = machine(*slots(radeon(), gpu(), gpu())), machine(*slots(None, gpu(), gpu()))
    assert kinds(old, new) == [("lost", None)]


def test_acs_the_iommu_and_routes(tree):
    old = tree(root_port(switch(gpu(), gpu())), iommu="identity")
    new = tree(root_port(switch(port(gpu(), acs=DIRECT | RR), gpu())), iommu="identity")
    acs, route = json.loads(run("diff", old, new, "--json").stdout)["changes"]
    assert (acs["devices"], acs["message"]) == (
        ["0000:02:00.0"],
        "ACS at 02:00.0 is now ReqRedir+.",
    )
    assert route["message"] == "Routes went from direct to via-cpu: 0>1."
    translated = pcietopo.load(tree(root_port(switch(gpu(), gpu())), iommu="DMA"))
    assert kinds(pcietopo.load(old), translated) == [("iommu", "on"), ("route", "via-cpu")]


FAULTS = {
    "narrow": {"lanes": 4},
    "noisy": {"files": aer({"RxErr": 5000})},
    "lost": {"fault": "all-ones"},
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [(False, True, "card"), (True, False, "slot"), (False, False, "gone"), (True, True, "both")],
)
def test_after_a_swap_the_fault_is_the_cards_or_the_slots(machine, fault, first, second, verdict):
    def card(serial, is_bad):
        return gpu(serial=serial, **{"files": aer()} | (FAULTS[fault] if is_bad else {}))

    old = machine(*slots(card(A, True), card(B, False), card(C, False)))
    new = machine(*slots(card(B, first), card(A, second), card(C, False)))
    found = [new for kind, new in kinds(old, new) if kind == "fault"]
    # A lost card shows no serial number, so with two of them nothing tells of a swap.
    assert found == ([] if (fault, verdict) == ("lost", "both") else [verdict])


def test_a_swap_is_told_by_uuid_but_not_by_a_redacted_one(machine):
    def reading(order, narrow):
        topo = machine(*slots(*(gpu(lanes=4 if n == narrow else None) for n in range(2))))
        return with_driver(topo, each=[{"uuid": f"GPU-{name}"} for name in order])

    old, new = reading("ab", 0), reading("ba", 1)
    assert ("fault", "card") in kinds(old, new)
    hidden = [pcietopo.Topology(pcietopo.snapshot(topo, redact=True)) for topo in (old, new)]
    assert [kind for kind in kinds(*hidden) if kind[0] != "link"] == [("fault", "moved")]


def test_a_new_card_in_the_bad_slot_and_a_move_to_an_empty_one(machine):
    old = machine(*slots(gpu(serial=A, lanes=4), None))
    assert ("fault", "slot") in kinds(old, machine(*slots(gpu(RTX_3090, lanes=4), None)))
    assert ("fault", "card") in kinds(old, machine(*slots(None, gpu(serial=A, lanes=4))))


def test_fix_touches_turn_ports_and_redirect_bits_only(machine):
    inner = switch(gpu(), acs=REDIRECT)
    outer = switch(inner, port(gpu(), acs=DIRECT | RR), nvme(), acs=REDIRECT)
    report = pcietopo.fix(machine(root_port(outer, acs=REDIRECT), iommu="identity"))
    assert report.commands == [
        "setpci -s 0000:02:00.0 ECAP_ACS+6.w=0000:000c",
        "setpci -s 0000:02:01.0 ECAP_ACS+6.w=0000:0004",
    ]
    assert [line[-9:] for line in report.undo] == ["000c:000c", "0004:0004"]
    assert report.kernel_option == (
        "pci=disable_acs_redir=0000:00:01.0/00.0/00.0;0000:00:01.0/00.0/01.0"
    )
    assert [[pair.route for pair in pairs] for pairs in (report.before, report.after)] == [
        ["via-cpu"] * 2,
        ["direct"] * 2,
    ]
    assert "07:00.0" in report.isolation
    assert "UpstreamFwd" in report.warnings[0]


def test_the_printed_fix_runs_setpci_and_nothing_else(tree, tmp_path):
    cmdline = "pci=disable_acs_redir=09:00.0;$(evil) vfio`evil`=1"
    parts = root_port(switch(gpu(), gpu(), acs=REDIRECT))
    script = run("fix", "--from", tree(parts, files={"proc/cmdline": cmdline})).stdout
    done = subprocess.run(
        ["sh", "-ec", f'setpci() {{ echo "$2"; }}\n{script}'], capture_output=True
    )
    assert (done.stdout, done.stderr) == (b"0000:02:00.0\n0000:02:01.0\n", b"")
    assert "'pci=disable_acs_redir=09:00.0;0000:00:01.0/00.0/00.0;" in script


@pytest.mark.parametrize(
    ("cards", "options", "exit_code", "said"),
    [
        ([gpu(), gpu(driver="vfio-pci")], {}, 0, "WARNING: This host passes devices to guests"),
        ([gpu(), gpu()], {"iommu": "DMA"}, 0, "add iommu=pt"),
        ([gpu(RTX_4090), gpu(RTX_4090)], {}, 0, "Nothing to fix"),
        ([gpu(), gpu()], {"root": False}, 3, "Run with sudo"),
        ([gpu(), gpu()], {"guest": True}, 3, "guest"),
    ],
)
def test_fix_says_what_it_cannot_do(tree, cards, options, exit_code, said):
    result = run("fix", "--from", tree(root_port(switch(*cards, acs=REDIRECT)), **options))
    assert (result.exit_code, said in prose(result).replace("# ", "")) == (exit_code, True)


def test_fix_under_an_assumed_acs(machine):
    report = pcietopo.fix(
        machine(root_port(switch(gpu(), gpu())), root=False, assume={"acs": "on"})
    )
    assert (len(report.commands), [pair.route for pair in report.after]) == (2, ["direct"] * 2)
