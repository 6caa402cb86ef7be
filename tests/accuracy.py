"""The bandwidth model against published measurements: ``python -m tests.accuracy``.

Each case's layout is built as a machine, so the whole product runs, from sysfs to ``Pair``.
"""

import json
import re
import tempfile
from statistics import median

import pcietopo
from fixtures import builder
from fixtures.parts import gpu, root_port, switch
from tests.support import shared

GBS_PER_LANE = {2: 0.5, 3: 0.9846, 4: 1.9692, 5: 3.9385}
CPUS = {
    "Turin": builder.TURIN,
    "Genoa|PRO 79": builder.GENOA,
    "Milan|PRO 59": builder.MILAN,
    "Rome|ROME|Ryzen 9 3": builder.ROME,
    "8592V|Gen11": builder.SAPPHIRE,
    "Ice Lake": builder.ICE_LAKE,
    "W-3265|G481": builder.SKYLAKE,
    " v4": builder.BROADWELL,
    " v2": builder.IVY_BRIDGE,
    "Core i7-12": builder.ALDER_LAKE,
    "Intel": builder.Cpu("Intel", "GenuineIntel", 6, 1, "8086:eeee", "8086:eeef"),
    "": builder.UNNAMED,
}


def _line_rate(case):
    return GBS_PER_LANE[case["pcie_gen"]] * min(case["width_a"], case["width_b"])


def _expected(case, p2p):
    # Of the GPU's model, only "GeForce 30 or not" enters the bandwidth.
    ids = "10de:2204" if "RTX 3090" in case["gpu"] else "10de:26b1"
    cards = [gpu(ids, gen=case["pcie_gen"], lanes=case[end]) for end in ("width_a", "width_b")]
    if case["route"] == "switch":
        buses = [builder.root_bus(root_port(switch(*cards, gen=5), gen=5))]
    else:
        far = int(case["route"] == "cross-socket")
        ports = [root_port(card, gen=5) for card in cards]
        buses = [builder.root_bus(ports[0]), builder.root_bus(ports[1], numa=far)]
    cpu = next(cpu for pattern, cpu in CPUS.items() if re.search(pattern, case["cpu"] or ""))
    with tempfile.TemporaryDirectory() as folder:
        topo = pcietopo.load(builder.rig(*buses, cpu=cpu).write(folder), assume={"p2p": p2p})
    return pcietopo.predict(topo, 0, 1).expected_gbs


def _score(cases, field, p2p):
    results = [(case[field], *_expected(case, p2p)) for case in cases]
    return {
        "cases": len(results),
        "error": median(abs((low + high) / 2 - real) / real for real, low, high in results),
        "inside": sum(low <= real <= high for real, low, high in results) / len(results),
        "width": median((high - low) / ((low + high) / 2) for _, low, high in results),
    }


def scores():
    cases = json.loads(shared("measurements/cases.json").read_text())
    cases = [case for case in cases if case["pcie_gen"] and case["width_a"] and case["width_b"]]
    peer = [
        case
        for case in cases
        if case["outcome"] == "works"
        and case["route"] in ("switch", "root-complex", "cross-socket")
        and (case["uni_p2p_gbs"] or 0) >= _line_rate(case) / 3
    ]
    staged = [case for case in cases if case["uni_staged_gbs"]]
    return {
        "Peer copies": _score(peer, "uni_p2p_gbs", "on"),
        "Staged copies": _score(staged, "uni_staged_gbs", "off"),
    }


def table_rows(found):
    return [
        f"| {name} | {s['cases']} | {s['error']:.1%} | {s['inside']:.0%} | {s['width']:.0%} |"
        for name, s in found.items()
    ]


if __name__ == "__main__":
    print("\n".join(table_rows(scores())))
