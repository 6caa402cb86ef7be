from tests import accuracy
from tests.support import ROOT


def test_the_model_fits_published_measurements_as_well_as_the_manual_says():
    found = accuracy.scores()
    peer, staged = found.values()
    assert peer["error"] <= 0.04
    assert peer["inside"] >= 0.80
    assert peer["width"] <= 0.25
    assert staged["error"] <= 0.10
    assert "\n".join(accuracy.table_rows(found)) in (ROOT / "docs/accuracy.md").read_text()
