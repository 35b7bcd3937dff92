import numpy as np
import pytest

from pplci.numerics.basin import Basin
from pplci.numerics.newton import Solution


def differentiate_double_well(point):
    """The maxima are at (-1, 0) and (1, 0), with equal values."""
    x, y = point
    return -50 * (x**2 - 1) ** 2 - 500 * y**2, np.array([-200 * x * (x**2 - 1), -1000 * y])


@pytest.mark.parametrize("y", [0.0, 5.0])
@pytest.mark.parametrize("x", [-1.3, -1.0, -0.4, 0.4, 1.3])
def test_only_starts_on_the_side_of_the_maximum_are_attracted(x, y):
    """A large error in y must not hide that x is at the other maximum."""
    axes, maximum = np.diag([400, 1000] ** np.array(-0.5)), Solution(np.array([1.0, 0.0]), 0.0, True)
    assert Basin(differentiate_double_well, maximum, axes, np.array([0.3, 3.0])).attracts_start(np.array([x, y])) == (
        x > 0
    )
