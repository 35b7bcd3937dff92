"""Systems whose declared graphs have latent confounders or undirected edges. The cause is x and the outcome is y."""

import numpy as np

from tests.support.scenarios import Arm, Scenario

CONFOUNDED = "x -> y; x <-> y"


def _build_scenario(graph, row_count, truth=0.5, arms=(), **equations):
    return Scenario({"u": lambda d: d.normal(), **equations}, [Arm(row_count), *arms], truth, {"graph": graph})


def _sample_outcome(d):
    return 0.5 * d.x + d.u + 0.3 * d.normal()


def build_adjustment_scenario(row_count, curve=0.0):
    """The latent confounder acts through w. Adjusting for the collider c would open a path."""
    return _build_scenario(
        "u [latent]; w <- u -> y; w -> x -> y; x <-> c <-> y",
        row_count,
        ua=lambda d: d.normal(),
        ub=lambda d: d.normal(),
        c=lambda d: d.ua + d.ub + d.normal(),
        w=lambda d: d.u + d.normal(),
        x=lambda d: d.w + curve * d.w**2 + d.ua + d.normal(),
        y=lambda d: 0.5 * d.x + d.u + curve * d.u**2 + d.ub + d.normal(),
    )


def build_instrument_scenario(row_count, strength, count=1, uneven=0.0):
    """`strength` is the expected first-stage F, less 1. The errors of x and y have a correlation of 0.9."""
    names, weight = [f"z{k}" for k in range(count)], np.sqrt(strength * 1.09 / row_count)
    return _build_scenario(
        f"{{{' '.join(names)}}} -> x; {CONFOUNDED}",
        row_count,
        **dict.fromkeys(names, lambda d: d.normal()),
        x=lambda d: weight * sum(d[name] for name in names) + d.u + 0.3 * d.normal(),
        y=lambda d: 0.5 * d.x + (d.u + 0.3 * d.normal()) * (1 + uneven * d.z0**2),
    )


def build_conditional_instrument(row_count, strength, count=1):
    """The instruments are valid only given w, whose effects are nonlinear."""
    names, weight = [f"z{k}" for k in range(count)], np.sqrt(strength * 1.09 / row_count)
    return _build_scenario(
        f"w -> {{{' '.join(names)}}} -> x; x <- w -> y; {CONFOUNDED}",
        row_count,
        w=lambda d: d.normal(),
        **dict.fromkeys(names, lambda d: d.w + 0.3 * d.w**2 + d.normal()),
        x=lambda d: weight * sum(d[name] for name in names) + d.w + d.u + 0.3 * d.normal(),
        y=lambda d: _sample_outcome(d) + 0.5 * d.w**2,
    )


def build_binary_instrument(row_count, strength):
    """An encouragement that one row in five gets, and a treatment that is taken or not."""
    return _build_scenario(
        f"z -> x; {CONFOUNDED}",
        row_count,
        z=lambda d: d.bernoulli(0.2),
        x=lambda d: 1.0 * (d.u + np.sqrt(strength * 10 / row_count) * d.z > 0),
        y=_sample_outcome,
    )


def build_front_door(row_count, first_t, second_t, count=1):
    """`first_t` and `second_t` are the weights into and out of each mediator, in standard errors."""
    names, (a, b) = (
        [f"m{k}" for k in range(count)],
        np.array([first_t / np.sqrt(2), second_t * np.sqrt(1.5)]) / np.sqrt(row_count),
    )
    return _build_scenario(
        f"x -> {{{' '.join(names)}}} -> y; x <-> y",
        row_count,
        count * a * b,
        x=lambda d: d.u + d.normal(),
        **dict.fromkeys(names, lambda d: a * d.x + d.normal()),
        y=lambda d: b * sum(d[name] for name in names) + d.u + d.normal(),
    )


def build_direct_experiment(row_count):
    arm = Arm(row_count // 2, {"x": lambda d: d.normal()})
    return _build_scenario(CONFOUNDED, row_count, arms=[arm], x=lambda d: d.u + d.normal(), y=_sample_outcome)


def build_upstream_experiment(row_count, soft=False):
    """w is confounded with both, so only its experiment helps: by a hard or a soft intervention."""
    arm = Arm(row_count // 2, soft={"w": 1.0}) if soft else Arm(row_count // 2, {"w": lambda d: d.normal()})
    return _build_scenario(
        "x <-> w <-> y; w -> x -> y",
        row_count,
        arms=[arm],
        ua=lambda d: d.normal(),
        w=lambda d: d.u + d.ua + d.normal(),
        x=lambda d: d.w + d.ua + d.normal(),
        y=_sample_outcome,
    )


def build_undirected_edge(row_count):
    """w may be a confounder, as it is, or a mediator."""
    return _build_scenario(
        "w -- x; {w x a} -> y",
        row_count,
        a=lambda d: d.normal(),
        w=lambda d: d.normal(),
        x=lambda d: d.w + d.normal(),
        y=lambda d: 0.5 * d.x + 0.3 * d.w + d.a + d.normal(),
    )


def build_invalid_instrument(row_count, direct_effect):
    """The graph misses an edge from z1 to y."""
    scenario = build_instrument_scenario(row_count, 50, count=2)
    return scenario._replace(equations=scenario.equations | {"y": lambda d: _sample_outcome(d) + direct_effect * d.z1})
