"""Systems with interventions downstream of the cause. Each function returns a `Scenario`, and its edges by name."""

from functools import partial

import numpy as np

from pplci.estimators.adjustment import RobustAdjustment
from pplci.methods.two_stage import TwoStage
from tests.support import scenarios as s
from tests.support.systems import compute_true_effects

INTERVENTION_VALUES = {
    "varied": lambda draw: 1 + 1.5 * draw.normal(),
    "constant": lambda _: 2.0,
    "at the mean": lambda _: 0.0,
}
WITHOUT_DOWNSTREAM = TwoStage(estimator=RobustAdjustment())
"""Two-stage on the observations that intervene on nothing downstream of the cause."""


def build_random_system(
    seed,
    variable_count,
    edge_probability,
    plain=800,
    each=None,
    dose="varied",
    noise="normal",
    targets_per_regime=1,
    weight_range=(0.3, 1),
):
    """A random graph with every variable a target. The cause x has a path to the outcome y, with a variable between.

    `plain` is the number of observational rows, `each` that of each regime, and `dose` a key of `INTERVENTION_VALUES`.
    """
    rng, shape = np.random.default_rng([seed, variable_count]), (variable_count, variable_count)
    while True:
        edges = rng.uniform(*weight_range, shape) * rng.choice([-1, 1], shape)
        edges *= np.triu(rng.random(shape) < edge_probability, 1)
        pairs = np.argwhere(np.triu(compute_true_effects(edges), 2))
        if len(pairs):
            break
    cause, outcome = pairs[rng.integers(len(pairs))]
    names = [{cause: "x", outcome: "y"}.get(node, f"v{node}") for node in range(variable_count)]

    def evaluate_equation(node, draw):
        mean = sum(edges[parent, node] * draw[names[parent]] for parent in np.flatnonzero(edges[:, node]))
        if noise != "uneven":
            return mean + s.ERRORS[noise](draw)
        return mean + draw.normal() * (np.sqrt(0.3 + 0.7 * np.minimum(draw.x**2, 9)) if node > cause else 1)

    arms = []
    for node in range(variable_count):
        targets = [names[(node + 2 * k) % variable_count] for k in range(targets_per_regime)]
        arms.append(s.Arm(each or 1200 // variable_count, dict.fromkeys(targets, INTERVENTION_VALUES[dose])))
    equations = {name: partial(evaluate_equation, node) for node, name in enumerate(names)}
    scenario = s.Scenario(equations, [s.Arm(plain), *arms], compute_true_effects(edges)[cause, outcome])
    return scenario, [(names[a], names[b]) for a, b in np.argwhere(edges)]


def build_nonlinear_mediator(seed, strength, row_count):
    """The outcome is quadratic in a mediator with extreme intervention values. The effect of x is 0.5."""
    equations = {
        "x": s.sample_normal,
        "m": lambda draw: 0.7 * draw.x + draw.normal(),
        "y": lambda draw: 0.15 * draw.x + 0.5 * draw.m + strength * draw.m**2 + draw.normal(),
    }
    arms = [s.Arm(row_count), s.Arm(row_count, {"m": lambda draw: 2 + draw.normal()})]
    return s.Scenario(equations, arms, 0.5), [("x", "m"), ("m", "y"), ("x", "y")]


def build_nonlinear_confounder(seed, strength, row_count):
    """Half of the base observations intervene on the cause, so their fit is less biased than the joint one."""
    equations = {
        "z": s.sample_normal,
        "x": lambda draw: strength * draw.z**2 + draw.normal(),
        "m": lambda draw: 0.7 * draw.x + strength * draw.z**2 + draw.normal(),
        "y": lambda draw: 0.15 * draw.x + 0.5 * draw.m + strength * draw.z**2 + draw.normal(),
    }
    arms = [s.Arm(row_count // 2), s.Arm(row_count // 2, {"x": s.sample_normal})]
    arms += [s.Arm(row_count, {name: INTERVENTION_VALUES["varied"]}) for name in "my"]
    edges = [("z", "x"), ("z", "m"), ("z", "y"), ("x", "m"), ("m", "y"), ("x", "y")]
    return s.Scenario(equations, arms, 0.5), edges
