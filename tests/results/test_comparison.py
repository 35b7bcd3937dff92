"""Methods and baselines side by side."""

import pytest

import pplci
from tests.support.special_names import DATA, MARKUP, TEX
from tests.support.systems import CLASSICAL, build_dataset, simulate_triangle


def test_the_comparison_labels_its_baselines():
    comparison = pplci.compare(DATA, MARKUP, TEX)
    frame = comparison.to_frame().set_index("method")
    assert list(frame.index) == [
        "auto",
        "experiment",
        "ancestral",
        "two-stage",
        "split",
        "lrt",
        "posterior",
        "learn-then-fit",
        "bootstrap",
    ]
    assert list(frame["guarantee"][-2:]) == ["no guarantee"] * 2
    assert "observational rows only" in comparison.skipped["dual"]


def test_the_baselines_match_the_known_order_when_it_is_obvious():
    data = build_dataset(simulate_triangle(count=2000))
    known = pplci.effect(data, "X1", "X3", "X1 -> X2 -> X3; X1 -> X3", method=CLASSICAL)
    assert pplci.effect(data, "X1", "X3", method="learn-then-fit").hull == pytest.approx(known.hull)
    assert pplci.effect(data, "X1", "X3", method="bootstrap").hull == pytest.approx(known.hull, abs=0.01)
    assert pplci.effect(data, "X3", "X1", method="bootstrap").text == "{0}"
