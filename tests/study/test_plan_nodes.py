"""Plans for models whose default analysis recodes columns."""

import numpy as np
import pytest

import pplci
from tests.manual.feature_table import FEATURES, Case


@pytest.mark.parametrize("name", [name for name in FEATURES if "categorical" in name or "group terms" in name])
def test_the_planned_width_is_that_of_the_default(name, tmp_path):
    model = Case.build(FEATURES[name], tmp_path).model
    plan = pplci.plan(model, "x", "y", 400, designs={"observe": [pplci.Do((), 400)]}, replications=10)
    width = np.ptp(pplci.effect(pplci.simulate(model, 400), "x", "y", model).hull)
    assert plan.to_frame()["width"][0] == pytest.approx(width, rel=0.35)
