import numpy as np
import pytest

import pplci
from pplci.likelihood.level_nodes import build_node_likelihood
from pplci.likelihood.nodes import NodeLikelihood
from pplci.model.mechanisms import Linear
from pplci.model.node import Node


@pytest.mark.parametrize("levels", [(0, 1), (1, 2, 5)])
def test_proportional_odds_equals_the_compiled_family(levels):
    rng = np.random.default_rng(0)
    node = Node("y", ("x",), Linear(), pplci.Ordinal(levels))
    arguments = node, rng.normal(size=(1, 50)), rng.choice(levels, 50).astype(float), rng.normal(size=(1, 50))
    closed_form, compiled = build_node_likelihood(*arguments), NodeLikelihood(*arguments)
    point = rng.normal(size=compiled.parameter_count)
    assert type(closed_form) is not NodeLikelihood
    for actual, expected in zip(closed_form.differentiate(point), compiled.differentiate(point), strict=True):
        assert actual == pytest.approx(expected)
