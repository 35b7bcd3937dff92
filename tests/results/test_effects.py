"""What `Effects` and `ScreenEffects` share: lookup, tables, discoveries and the weakest guarantee."""

from types import SimpleNamespace

import pytest

import pplci
from tests.support.paths import ROOT


@pytest.mark.parametrize("other", ["asymptotic", "finite-sample"])
def test_the_guarantee_of_all_pairs_is_the_weakest(other):
    sets = [SimpleNamespace(guarantee=guarantee) for guarantee in ("none", other)]
    assert pplci.Effects.guarantee.fget(SimpleNamespace(_distinct_sets=sets)) == "none"


@pytest.mark.parametrize(
    ("exclude", "causes", "result_type"),
    [([], ["dose", "age"], pplci.Effects), (["dose"], ["dose", "age"], pplci.ScreenEffects)],
)
def test_lookup_table_and_discoveries_cover_the_same_pairs(exclude, causes, result_type):
    """An excluded target is answered as in a screen, and the other cause by a method."""
    data = pplci.read(ROOT / "examples" / "trial.csv", intervention="do", exclude=exclude)
    results = pplci.effects(data, causes=causes, outcomes=["marker", "response"], simultaneous=True)
    assert type(results) is result_type
    table = results.to_frame(pvalue=True)
    assert list(zip(table["cause"], table["outcome"], strict=True)) == list(results)
    assert list(table["set"]) == [result.text for result in results.values()]
    for result in results.values():
        assert result.notes.count("This is one of 4 sets that hold all at once, at 95%.") == 1

    pvalues = sorted(table["pvalue"])
    expected_count = max((rank for rank, pvalue in enumerate(pvalues, 1) if pvalue < 0.1 * rank / 4), default=0)
    assert list(results.discoveries(fdr=0.1)["pvalue"]) == pytest.approx(pvalues[:expected_count], rel=1e-4)
