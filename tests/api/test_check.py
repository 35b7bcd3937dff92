"""The plot of a diagnosis with many regimes."""

import itertools

import pplci
from tests.support.paths import ROOT


def test_regimes_beyond_the_palette_are_drawn_as_one_series():
    truth = pplci.Model.load(ROOT / "examples" / "trial.toml")
    groups = [group for size in (1, 2, 3) for group in itertools.combinations(truth.graph, size)]
    [first, *_] = pplci.check(pplci.simulate(truth, 100, [pplci.Do(group, 20) for group in groups])).plot()
    labels = [text.get_text() for text in first.figure.legends[0].get_texts()]
    assert len(labels) == 10 and labels[:2] == ["6 other regimes", "observational"]
