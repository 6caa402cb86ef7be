import re

import pytest

import pcietopo
from fixtures.builder import SKYLAKE, rig
from fixtures.parts import (
    DIRECT,
    REDIRECT,
    RTX_3090,
    gpu,
    nic,
    nvme,
    port,
    radeon,
    root_port,
    switch,
)
from tests.support import lspci, prose, run, with_driver


def node(last=None, network=True, acs=DIRECT, uplink=None, drive=None, **fourth):
    ports = [port(gpu(), slot=slot) for slot in (1, 2, 3)]
    ports += [port(*([gpu()] if last is None else last), slot=4, **fourth)]
    ports += [port(*[nic()] * network, slot=5)]
    return root_port(drive or nvme()), root_port(switch(*ports, acs=acs, lanes=uplink))


@pytest.fixture
def hosts(tmp_path, machine):
    """Save machines as node0, node1 and so on, and return their folder."""

    def hosts(*machines):
        (folder := tmp_path / "hosts").mkdir()
        for number, one in enumerate(machines):
            topo = one if isinstance(one, pcietopo.Topology) else machine(*one)
            (folder / f"node{number}.json").write_text(topo.snapshot.to_json())
        return folder

    return hosts


def oddities(report):
    return [f"{h.host}: {d.message}" for g in report.groups for h in g.odd for d in h.differences]


@pytest.mark.parametrize(
    ("odd", "said"),
    [
        (node([gpu(lanes=8)]), "slot 4 at x8; 3 others at x16"),
        (node([]), "slot 4 empty; 3 others with .*RTX 6000"),
        (node([gpu(RTX_3090)]), "slot 4 with .*RTX 3090; 3 others with .*RTX 6000"),
        (node([gpu(fault="all-ones")]), "slot 4 off the bus; 3 others on the bus"),
        (node(target_gen=3), "slot 4 pinned to Gen3; 3 others not pinned"),
        (node(gen=3), "slot 4 able to do Gen3; 3 others able to do Gen4"),
        (node(uplink=8), "the uplink of switch 02:00.0 at x8; 3 others at x16"),
        (node(network=False), "slot 5 empty; 3 others with "),
    ],
)
def test_an_odd_host_and_how(hosts, odd, said):
    report = pcietopo.fleet(hosts(node(), odd, node(), node()))
    (line,) = oddities(report)
    assert re.match(f"node1: {said}", line)
    assert (len(report.groups), report.exit_code) == (1, 1)


def test_settings_of_the_whole_host(hosts, machine):
    usual, odd = machine(*node()), machine(*node(acs=REDIRECT), iommu="DMA")
    lines = oddities(pcietopo.fleet(hosts(*[with_driver(usual)] * 2, with_driver(odd, "gpu"))))
    assert lines == [
        "node2: the host with the IOMMU translating; 2 others with the IOMMU off",
        "node2: the host with peer access for no pairs; 2 others with peer access for all pairs",
        "node2: every card with ACS redirect on; 2 others with ACS redirect off",
    ]


def test_bus_numbers_idle_links_and_unread_facts_are_no_difference(hosts, machine, tree, saved):
    renumbered = machine(*node(drive=switch(nvme(), nvme())))
    moved_root = machine(*node()).snapshot.to_json().replace("0000:00:", "0000:01:")
    dumped = pcietopo.load(saved(lspci(tree(*node()), "-Dvvvnnxxxx")))
    others = node([gpu(idle_gen=1)]), machine(*node(), root=False), dumped
    report = pcietopo.fleet(hosts(node(), renumbered, *others), saved(moved_root))
    assert (len(report.groups), oddities(report), report.exit_code) == (1, [], 0)
    assert [gap.what.partition(",")[0] for gap in report.missing] == [
        "ACS and pinned speeds of node3"
    ]


def test_a_radeon_that_narrows_when_idle_is_not_odd(hosts):
    idle = radeon()
    idle.lanes = 1
    assert (
        oddities(pcietopo.fleet(hosts(*([root_port(c)] for c in (radeon(), radeon(), idle))))) == []
    )


def test_layouts_are_grouped_and_a_bare_host_stays_with_its_board(hosts, machine):
    other = machine(root_port(gpu(RTX_3090)), cpu=SKYLAKE)
    bare = root_port(nvme()), root_port()
    report = pcietopo.fleet(hosts(*[node()] * 4, *[node([])] * 3, other, bare))
    assert [(g.layout[0], len(g.hosts), [h.host for h in g.odd]) for g in report.groups] == [
        ("4", 5, ["node8"]),
        ("3", 3, []),
        ("1", 1, []),
    ]


def test_of_two_hosts_neither_is_the_usual_one(hosts):
    assert len(oddities(pcietopo.fleet(hosts(node(), node([gpu(lanes=8)]))))) == 2


def test_an_unreadable_file_is_reported_and_the_rest_go_on(hosts):
    folder = hosts(node(), node())
    (folder / "node10.json").write_text("{")
    result = run("fleet", folder, folder / "absent")
    assert result.exit_code == 2
    for words in ("node0, node1", "node10.json: damaged JSON", "0 odd, 2 files not read"):
        assert words in prose(result)
    assert "no host could be read" in prose(run("fleet", folder / "node10.json"))


def test_a_sysfs_folder_is_one_host_and_like_names_keep_their_paths(tmp_path):
    folders = [rig(*node()).write(tmp_path / rack / "node") for rack in "ab"]
    steps = []
    report = pcietopo.fleet(*folders, progress=lambda done, name: steps.append(done))
    assert (report.groups[0].hosts, steps) == (list(map(str, folders)), [0, 0.5])
