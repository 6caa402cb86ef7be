import pytest

import pcietopo
from fixtures.examples import EXAMPLES
from fixtures.parts import (
    REDIRECT,
    RTX_3090,
    RTX_A6000,
    RX_7900,
    aer,
    gpu,
    port,
    radeon,
    root_port,
    splitter,
    switch,
)
from tests.support import ROOT, faults, lspci, prose, run, run_json, unchecked, with_driver

HOUR = {"proc/uptime": "3600.0 1.0"}


def exported(topo):
    return pcietopo.export(topo, "rig").text


def labelled(text, *labels):
    for label in labels:
        text = text.replace('# label = ""', f'label = "{label}"', 1)
    return text


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_machine_passes_its_own_rig_file(name, tmp_path):
    path = tmp_path / "rig.toml"
    assert run("export", "rig", "--example", name, "-o", path).exit_code == 0
    result = run("check", "--example", name, "--expect", path)
    assert (result.exit_code, max(map(len, result.output.splitlines())) <= 80) == (0, True)


@pytest.mark.parametrize("flags", [["-nn"], [], ["-tvnn"], ["-vvv"], ["-xxxx"]])
def test_it_asks_only_for_what_could_be_read(tree, saved, flags):
    folder = tree(root_port(switch(gpu(RTX_A6000), gpu(RTX_A6000, idle_gen=1))), iommu="identity")
    dump = pcietopo.load(saved(lspci(folder, *flags)))
    rig = saved(exported(dump))
    for topo in (dump, with_driver(pcietopo.load(folder), "gpu")):
        report = pcietopo.check(topo, expect=rig)
        assert (
            faults(topo, report),
            {"below-expected", "wrong-route"} & unchecked(report).keys(),
        ) == ([], set())


def rig_of(cards=None, middle=None, acs=0):
    cards = cards or [gpu(), gpu()]
    riser = root_port(gpu(RTX_3090, lanes=1, idle_gen=1), files=aer())
    box = root_port(switch(*(port(*filter(None, [c]), files=aer()) for c in cards), acs=acs))
    return middle or root_port(radeon(), files=aer(), slot=2), box, riser


@pytest.mark.parametrize(
    ("parts", "expected", "said"),
    [
        (rig_of(), [], ""),
        (
            rig_of(middle=root_port(slot=2)),
            [("gpu-missing", "error", [])],
            'No GPU is at "top shelf", slot 2',
        ),
        (rig_of([gpu(), gpu(RTX_A6000)]), [("wrong-model", "error", [2])], "not 10de:26b1"),
        (rig_of([gpu(), gpu(), gpu()]), [("gpu-unexpected", "warning", [3])], "no position"),
        (
            rig_of([None, gpu(), gpu()]),
            [("gpu-missing", "error", []), ("gpu-unexpected", "warning", [2])],
            '"left"',
        ),
        (
            rig_of([gpu(width=8), gpu()]),
            [("below-expected", "error", [1])],
            '"left"): the link is x8',
        ),
        (rig_of([gpu(), gpu(gen=3)]), [("below-expected", "error", [2])], "Gen3 at best"),
        (
            rig_of([gpu(files=aer({"RxErr": 5})), gpu()]),
            [("below-expected", "error", [1]), ("link-errors", "warning", [1])],
            "5 an hour",
        ),
        (rig_of([gpu(files=aer({"RxErr": 1})), gpu()]), [], ""),
        (
            rig_of(acs=REDIRECT),
            [("wrong-route", "error", [1, 2]), ("acs-redirect", "warning", [1, 2])],
            "redirected, not direct",
        ),
    ],
)
def test_a_machine_is_held_to_the_file_from_its_good_day(machine, saved, parts, expected, said):
    """Without the Radeon and its three buses, every later card has another address."""
    rig = saved(labelled(exported(machine(*rig_of(), files=HOUR)), "top shelf", "left"))
    topo = machine(*parts, files=HOUR)
    report = pcietopo.check(topo, expect=rig)
    assert faults(topo, report) == expected
    assert said in " ".join(finding.message for finding in report.findings)
    assert report.exit_code == any(severity == "error" for _, severity, _ in expected)


def test_export_says_what_it_takes_on_trust(machine, saved):
    topo = machine(
        root_port(gpu(lanes=1)), root_port(gpu(lanes=8)), root_port(switch(gpu(), lanes=8))
    )
    report = pcietopo.export(topo, "rig")
    assert ["accepts" in note for note in report.notes].count(True) == 3
    assert pcietopo.check(topo, expect=saved(report.text)).status == "pass"


@pytest.mark.parametrize(
    ("count", "last", "rules"),
    [
        (8, {}, []),
        (8, {"width": 8}, []),
        (8, {"width": 4}, ["below-expected"]),
        (7, {}, ["gpu-missing"]),
        (9, {}, ["gpu-unexpected"]),
    ],
)
def test_a_file_of_two_lines(machine, saved, count, last, rules):
    topo = machine(*(root_port(gpu()) for _ in range(count - 1)), root_port(gpu(), **last))
    report = pcietopo.check(topo, expect=saved('gpus = 8\nmin_width = "x8"\n'))
    assert [rule for rule, _, _ in faults(topo, report)] == rules


def test_the_least_generation_does_not_fire_on_an_idle_gpu(machine, saved):
    topo = machine(*(root_port(gpu(idle_gen=1)) for _ in range(2)), root_port(gpu(), target_gen=3))
    topo = with_driver(topo, each=[{"performance_state": state} for state in (8, 0, 8)])
    report = pcietopo.check(topo, expect=saved("min_gen = 4"), skip="slow-link")
    assert faults(topo, report) == [("below-expected", "error", [n]) for n in (1, 2)]


@pytest.mark.parametrize(
    ("text", "options", "rule"),
    [
        ("max_errors_per_hour = 5", {}, "below-expected"),
        ("min_nvlinks = 4", {}, "below-expected"),
        ('routes = "nvlink"', {}, "wrong-route"),
        ('routes = ["direct"]', {"root": False}, "wrong-route"),
        ("min_width = 8", {"guest": True}, "below-expected"),
    ],
)
def test_a_demand_that_cannot_be_checked_exits_3(machine, saved, text, options, rule):
    topo = machine(root_port(switch(gpu(RTX_A6000), gpu(RTX_A6000))), **options)
    report = pcietopo.check(topo, expect=saved(text))
    assert (report.exit_code, rule in unchecked(report), faults(topo, report)) == (3, True, [])


def test_a_radeon_that_may_be_idling_narrow_is_not_failed(machine, saved):
    report = pcietopo.check(
        machine(root_port(gpu(RX_7900, lanes=1))), expect=saved("min_width = 8")
    )
    assert (report.exit_code, "idle" in unchecked(report)["below-expected"]) == (3, True)


def test_routes_are_judged_without_a_driver_where_wiring_settles_them(machine, saved):
    rig = saved('routes = ["direct"]')
    exits = [
        pcietopo.check(machine(root_port(switch(gpu(), gpu(), acs=acs))), expect=rig).exit_code
        for acs in (0, REDIRECT)
    ]
    assert exits == [0, 1]


@pytest.mark.parametrize(
    ("ids", "model", "exit_code"),
    [
        (RTX_3090, '"RTX 3090"', 0),
        (RTX_3090, '"nvidia geforce rtx3090"', 0),
        (RTX_3090, '["RTX 4090", "10DE:2204"]', 0),
        (RTX_3090, '"3090 Ti"', 1),
        ("10de:2203", '"RTX 3090"', 1),
        ("10de:20b2", '"A100-SXM4-80GB"', 0),
        ("10de:20b2", '"A10"', 1),
        ("10de:3fff", '"RTX 6090"', 3),
    ],
)
def test_models_by_name_or_id(machine, saved, ids, model, exit_code):
    rig = saved(f"model = {model}")
    assert pcietopo.check(machine(root_port(gpu(ids))), expect=rig).exit_code == exit_code


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("gpus = 8\nmin_widht = 8", "'min_widht'. The nearest valid one is 'min_width'"),
        ("count = 8", "nearest valid one is 'gpus'"),
        ('[[gpu]]\npostion = "00:01.0/00.0"', r"'postion' in \[\[gpu]] number 1.*'position'"),
        ('[[gpu]]\nposition = "00:01.0/00.0"\ngpus = 8', r"above the first \[\[gpu]]"),
        ('label = "top"', r"belongs under a \[\[gpu]]"),
        ('[[gpu]]\nlabel = "top"', "there is no position"),
        ('[[gpu]]\nposition = "slot 3"', "should look like"),
        ('[[gpu]]\nposition = "00:01.0/00.0"\n' * 2, "two .* have the position"),
        ("gpu = 8", "write gpus = 8"),
        ("gpus = true", "gpus = True is not valid"),
        ("min_width = 7", "1, 2, 4, 8 or 16"),
        ('riser = "x8"', "1, 4 or 16"),
        ("riser = x1", "not valid TOML.*line 1"),
        ('routes = ["p2p"]', "'direct'"),
        ("max_errors_per_hour = nan", "not valid"),
        ("# nothing\nversion = 1", "asks for nothing"),
        ("version = 2\ngpus = 1", "newer pcietopo"),
    ],
)
def test_a_mistake_is_named(saved, text, said):
    path = saved(text)
    with pytest.raises(pcietopo.InputError, match=f"{path.name}: .*{said}"):
        pcietopo.example("desktop", expect=path)


def test_labels_and_risers_show_in_every_command(tree, saved):
    folder = tree(root_port(gpu(lanes=1)), root_port(splitter(gpu(), gpu())))
    label = 'top <b>\\"shelf\\"\\u001b[2J\\nrm -rf x'
    rig = saved(labelled(exported(pcietopo.load(folder)), "CPU slot", label))
    source = "--from", folder, "--expect", rig
    cards = run_json("show", *source)["gpus"]
    assert [card["label"] for card in cards] == [
        "CPU slot",
        'top <b>"shelf"\x1b[2J\nrm -rf x',
        None,
    ]
    assert cards[0]["riser"] == {"width": 1, "source": "declared"}
    for command in (
        ["show"],
        ["show", "--dot"],
        ["matrix"],
        ["explain", "CPU slot", "1"],
        ["check"],
    ):
        output = run(*command, *source).output
        assert ("CPU slot" in output, "\x1b" in output, "\nrm" in output) == (True, False, False)
    again = saved(run("export", "rig", *source).stdout)
    assert run_json("show", "--from", folder, "--expect", again)["gpus"] == cards
    assert "also an input" in prose(run("export", "rig", *source, "-o", rig))


def test_a_label_that_is_another_gpus_index_is_not_guessed_at(saved):
    rig = saved(labelled(exported(pcietopo.example("desktop")), "1"))
    with pytest.raises(pcietopo.UsageError, match="give an address"):
        pcietopo.predict(pcietopo.example("desktop", expect=rig), 0, 1)


def test_the_frozen_rig_file_of_format_1_opens_whole():
    topo = pcietopo.example("switch-box", expect=ROOT / "fixtures/rig-v1.toml")
    assert [(card.label, card.riser and card.riser.width) for card in topo.gpus[:2]] == [
        ("top shelf, 3rd", 16),
        (None, None),
    ]
    report = pcietopo.check(topo)
    assert [rule for rule, _, _ in faults(topo, report)] == [
        *["below-expected"] * 2,
        *["wrong-route"],
        "acs-redirect",
    ]
