"""Systems that break the linear Gaussian model, drawn without pplci. The cause is x and the outcome is y.

Each function returns a `Scenario`. Its equations work on arrays of `(replicate, row)`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import pplci
from pplci.data.context import Context
from pplci.data.regime import Regime
from pplci.data.storage import Block
from pplci.methods.runner import resolve_method, run_method
from pplci.problem.question import Question


class Arm(NamedTuple):
    rows: int
    hard: dict[str, Callable] = {}  # noqa: RUF012
    """By target, its value from the `Draw` so far."""
    soft: dict[str, float] = {}  # noqa: RUF012
    """By target, its shift."""


class Draw(dict):
    """The variables so far, and fresh noise."""

    def __init__(self, rng, shape):
        self.rng, self.shape = rng, shape

    __getattr__ = dict.__getitem__

    def normal(self):
        return self.rng.standard_normal(self.shape)

    def bernoulli(self, probability):
        return (self.rng.random(self.shape) < probability) * 1.0


class Scenario(NamedTuple):
    equations: dict[str, Callable]
    """In causal order. A name that starts with u is latent."""
    arms: list[Arm]
    truth: float
    model: dict = {}  # noqa: RUF012
    is_hard_declared: bool = False
    """Whether the dataset is as if read with `soft=False`."""

    def simulate_dataset(self, replicates, seed):
        rng, parts, regimes = np.random.default_rng(seed), [], []
        names = tuple(sorted(name for name in self.equations if not name.startswith("u")))
        for index, arm in enumerate(self.arms):
            draw = Draw(rng, (replicates, arm.rows))
            for name, equation in self.equations.items():
                draw[name] = arm.hard.get(name, equation)(draw) + arm.soft.get(name, 0) + np.zeros(draw.shape)
            parts.append(np.stack([draw[name] for name in names], axis=1))
            regimes.append(
                Regime(
                    tuple(sorted(arm.hard.keys() & set(names))),
                    tuple(sorted(arm.soft)),
                    f"arm {index}" if arm.soft else "",
                )
            )
        distinct = tuple(dict.fromkeys(regimes))
        codes = np.repeat([distinct.index(regime) for regime in regimes], [arm.rows for arm in self.arms])
        blocks = [Block(np.concatenate(parts, axis=2), codes.astype(np.uint16))]
        context = Context(is_hard_declared=self.is_hard_declared)
        return pplci.Dataset.from_parts(names, distinct, blocks, context=context)

    def simulate_question(self, replicates, seed=0):
        return Question.pose(self.simulate_dataset(replicates, seed), [("x", "y")], pplci.Model(**self.model))

    def evaluate_coverage(self, replicates, method="auto", seed=0):
        """Whether each replicate's set covers, and its width."""
        answer = run_method(resolve_method(method), self.simulate_question(replicates, seed))
        return pd.DataFrame({"covers": answer.contains(self.truth)[:, 0], "width": answer.widths[:, 0]})


def sample_normal(draw):
    return draw.normal()


TIERS = {"tiers": [["z"], ["x"], ["y"]]}
TWO_CONFOUNDER_TIERS = {"tiers": [["w", "z"], ["x"], ["y"]]}
PAIR = {"graph": "x -> y"}
TRIALS = {
    "hard": lambda row_count: Arm(row_count, {"x": sample_normal}),
    "constant": lambda row_count: Arm(row_count, {"x": lambda _: 1.5}),
    "soft": lambda row_count: Arm(row_count, soft={"x": 1.5}),
    "weak constant": lambda row_count: Arm(row_count, {"x": lambda _: 0.15}),
    "weak soft": lambda row_count: Arm(row_count, soft={"x": 0.15}),
}


def build_latent_confounder(row_count, strength, trial="hard"):
    equations = {
        "u": sample_normal,
        "x": lambda v: strength * v.u + v.normal(),
        "y": lambda v: 0.5 * v.x + strength * v.u + v.normal(),
    }
    return Scenario(equations, [Arm(row_count), TRIALS[trial](row_count // 5)], 0.5)


def build_mismeasured_confounder(row_count, strength, trial="hard"):
    scenario = build_latent_confounder(row_count, strength, trial)
    return scenario._replace(equations=scenario.equations | {"z": lambda v: v.u + v.normal()})


def build_heteroskedastic_errors(row_count, strength, model=TIERS):
    equations = {
        "z": sample_normal,
        "x": lambda v: 0.5 * v.z + v.normal(),
        "y": lambda v: 0.5 * v.x + 0.5 * v.z + np.exp(strength * v.x / 2) * v.normal(),
    }
    return Scenario(equations, [Arm(row_count)], 0.5, model)


def build_heteroskedastic_unknown_order(row_count, strength):
    scenario = build_heteroskedastic_errors(row_count, strength, {})
    return scenario._replace(arms=[Arm(row_count), Arm(row_count // 2, {"z": lambda v: 1 + 2 * v.normal()})])


def build_binary_outcome(row_count, risk, base=0.05, treated=0.1):
    equations = {"x": lambda v: v.bernoulli(treated), "y": lambda v: v.bernoulli(base + (risk - base) * v.x)}
    return Scenario(equations, [Arm(row_count)], risk - base, PAIR)


def build_rare_events(row_count, risk):
    """30 treated rows, and a risk of 1% without treatment."""
    equations = {"x": lambda _: 0.0, "y": lambda v: v.bernoulli(0.01 + (risk - 0.01) * v.x)}
    return Scenario(equations, [Arm(row_count, {"x": lambda _: 0.0}), Arm(30, {"x": lambda _: 1.0})], risk - 0.01)


def build_sparse_counts(row_count, rate, control_rate=0.1):
    equations = {
        "x": lambda _: 0.0,
        "y": lambda v: v.rng.poisson((control_rate + (rate - control_rate) * v.x) * v.rng.gamma(1, 1, v.shape)),
    }
    return Scenario(
        equations, [Arm(row_count, {"x": lambda _: 0.0}), Arm(30, {"x": lambda _: 1.0})], rate - control_rate
    )


def build_zero_inflated_outcome(row_count, probability):
    """An amount that is 0 in most rows, and continuous in the rest."""
    equations = {
        "x": lambda _: 0.0,
        "y": lambda v: v.bernoulli(0.05 + (probability - 0.05) * v.x) * v.rng.gamma(4, 0.25, v.shape),
    }
    return Scenario(
        equations, [Arm(row_count, {"x": lambda _: 0.0}), Arm(30, {"x": lambda _: 1.0})], probability - 0.05
    )


def _build_confounded_scenario(term, row_count, strength, **sources):
    equations = (sources or {"z": sample_normal}) | {
        "x": lambda v: strength * term(v) + v.normal(),
        "y": lambda v: 0.5 * v.x + strength * term(v) + v.normal(),
    }
    return Scenario(equations, [Arm(row_count)], 0.5, TWO_CONFOUNDER_TIERS if "w" in sources else TIERS)


def build_quadratic_confounder(row_count, strength):
    return _build_confounded_scenario(lambda v: v.z**2, row_count, strength)


def build_sinusoidal_confounder(row_count, strength):
    return _build_confounded_scenario(lambda v: 2 * np.sin(2 * v.z), row_count, strength)


def build_interacting_confounders(row_count, strength):
    return _build_confounded_scenario(lambda v: v.z * v.w, row_count, strength, z=sample_normal, w=sample_normal)


def build_coded_categories(row_count, strength):
    means = np.array([0, 2, -1, 1.5, -2, 0.5])
    return _build_confounded_scenario(
        lambda v: means[v.z.astype(int)], row_count, strength, z=lambda v: v.rng.integers(6, size=v.shape)
    )


def build_effect_modifier(row_count, strength):
    """The cause varies most where its effect is largest, so that a pooled slope is not the average effect."""
    equations = {
        "z": sample_normal,
        "x": lambda v: 0.5 * v.z + (0.5 + expit(2 * v.z)) * v.normal(),
        "y": lambda v: (0.5 + strength * v.z) * v.x + v.z + v.normal(),
    }
    return Scenario(equations, [Arm(row_count)], 0.5, TIERS)


def build_categorical_modifier(row_count, strength):
    """The effect is not linear in the modifier's codes."""
    slopes, standard_deviations = np.array([1.0, -2, 1]), np.array([0.5, 2, 0.5])
    equations = {
        "z": lambda v: v.rng.integers(3, size=v.shape),
        "x": lambda v: standard_deviations[v.z.astype(int)] * v.normal(),
        "y": lambda v: (0.5 + strength * slopes[v.z.astype(int)]) * v.x + v.normal(),
    }
    return Scenario(equations, [Arm(row_count)], 0.5, TIERS)


def build_intervened_modifier(row_count, strength):
    """Half of the rows set the modifier high. The target is the effect in the others."""
    return build_effect_modifier(row_count, strength)._replace(
        arms=[Arm(row_count), Arm(row_count, {"z": lambda v: 2 + v.normal()})]
    )


def build_quadratic_cause(row_count, strength):
    """Only the parent of the cause has an experiment. The quadratic term misleads the order test."""
    equations = {
        "z": sample_normal,
        "x": lambda v: 0.5 * v.z + strength * v.z**2 + v.normal(),
        "y": lambda v: 0.5 * v.x + 0.5 * v.z + v.normal(),
    }
    arms = [Arm(row_count // 2), Arm(row_count // 2, {"z": lambda v: 1 + 1.5 * v.normal()})]
    return Scenario(equations, arms, 0.5)


def build_saturating_cause(row_count, strength):
    """Like `build_quadratic_cause`, with a saturating function, a constant intervention value and a second parent."""
    equations = {
        "w": sample_normal,
        "z": sample_normal,
        "x": lambda v: 4 * strength * np.tanh(v.z) + 0.5 * v.w + v.normal(),
        "y": lambda v: 0.5 * v.x + 0.5 * v.z - 0.5 * v.w + v.normal(),
    }
    third = row_count // 3
    return Scenario(equations, [Arm(third), Arm(third, {"z": lambda _: 2.5}), Arm(third, {"w": sample_normal})], 0.5)


def build_cubic_cause(row_count, strength, dose=1.0, spread=0.0):
    """The cubic term nearly cancels the mean shift from the intervention, so the cause seems to come first."""
    equations = {
        "z": sample_normal,
        "x": lambda v: strength * v.z**3 + v.normal(),
        "y": lambda v: 0.5 * (v.x + v.z) + v.normal(),
    }
    return Scenario(equations, [Arm(row_count), Arm(row_count // 2, {"z": lambda v: dose + spread * v.normal()})], 0.5)


def build_heterogeneous_effect(row_count):
    """People who gain most take the treatment, so control rows must not join the trial."""
    equations = {
        "u": sample_normal,
        "x": lambda v: v.bernoulli(expit(2 * v.u + 1)),
        "y": lambda v: (0.5 + 2 * v.u) * v.x + v.normal(),
    }
    return Scenario(
        equations, [Arm(5 * row_count), Arm(row_count, {"x": lambda v: v.bernoulli(0.5)})], 0.5, is_hard_declared=True
    )


def build_jittered_intervention(row_count):
    return build_latent_confounder(row_count, 1)._replace(
        arms=[Arm(row_count), Arm(row_count // 5, {"x": lambda v: 2 + 0.01 * v.normal()})]
    )


def build_weak_interventions(row_count):
    return build_latent_confounder(row_count, 1.5)._replace(
        arms=[Arm(row_count), *[Arm(row_count // 10, soft={"x": 0.1})] * 10]
    )


def build_intervened_outcome(row_count):
    arms = [
        Arm(row_count),
        Arm(row_count, {"x": sample_normal}),
        Arm(row_count, {"x": sample_normal, "y": sample_normal}),
    ]
    return build_latent_confounder(row_count, 1)._replace(arms=arms, model={"tiers": [["x"], ["y"]]})


def build_additional_soft_target(row_count):
    """It follows the outcome, so adjusting for its value would bias the stratum."""
    scenario = build_latent_confounder(row_count, 1)
    arms = [Arm(row_count), Arm(row_count // 5, {"x": sample_normal}), Arm(row_count, {"x": sample_normal}, {"z": 1.0})]
    equations = scenario.equations | {"z": lambda v: v.y + v.normal()}
    return Scenario(equations, arms, 0.5, {"tiers": [["x"], ["y"], ["z"]]}, is_hard_declared=True)


def build_confounded_doses(row_count):
    scenario = build_quadratic_confounder(row_count, 1)
    return scenario._replace(arms=[Arm(row_count, {"x": lambda v: v.z**2 + v.normal()})])


def build_batch_shift(row_count, strength):
    """The rows that set z also shift x, which fakes z as an ancestor of x. In truth z follows x and y."""
    equations = {"u": lambda _: 0.0, "x": lambda v: v.u + v.normal(), "y": lambda v: 0.5 * v.x + v.normal()}
    equations["z"] = lambda v: v.x + v.y + v.normal()
    batch = Arm(row_count // 2, {"z": lambda _: 3.0, "u": lambda _: strength})
    return Scenario(equations, [Arm(row_count), batch], 0.5)


def build_unit_leverage(row_count):
    equations = {"x": lambda v: np.arange(row_count) == 0, "y": lambda v: 0.5 * v.x + (1 + 4 * v.x) * v.normal()}
    return Scenario(equations, [Arm(row_count)], 0.5, PAIR)


def build_linear_scenario(row_count, errors=sample_normal, targets=("z", "y"), model=None):
    """The model holds, apart from the distribution of the errors."""
    equations = {
        "z": errors,
        "x": lambda v: 0.7 * v.z + errors(v),
        "w": lambda v: 0.5 * v.x + errors(v),
        "y": lambda v: 0.3 * v.x + 0.4 * v.w - 0.5 * v.z + errors(v),
    }
    arms = [Arm(row_count), *(Arm(row_count // 4, {name: lambda v: 1 + v.normal()}) for name in targets)]
    return Scenario(equations, arms, 0.5, model or {})


ERRORS = {
    "normal": sample_normal,
    "t(5)": lambda v: v.rng.standard_t(5, v.shape),
    "t(3)": lambda v: v.rng.standard_t(3, v.shape),
    "lognormal": lambda v: v.rng.lognormal(0, 1, v.shape) / 2,
    "uniform": lambda v: v.rng.uniform(-2, 2, v.shape),
}


def build_bounded_quadratic(errors, row_count, strength):
    """`build_linear_scenario`, with a bounded quadratic term in the cause's mechanism."""
    scenario = build_linear_scenario(row_count, errors)
    curve = {"x": lambda v: 0.7 * v.z + strength * np.minimum(v.z**2, 9) + errors(v)}
    return scenario._replace(equations=scenario.equations | curve)


def build_bounded_confounder(row_count, partial_r_squared, uneven=False):
    """The confounder has the declared `partial_r_squared` with x, and with y given x, so it attains the bound."""
    cause_weight = np.sqrt(partial_r_squared / (1 - partial_r_squared))
    outcome_weight = cause_weight / np.sqrt(1 - partial_r_squared)

    def sample_error(d):
        return d.normal() * ((d.x - 0.5 * d.z) * np.sqrt(1 - partial_r_squared) if uneven else 1)

    equations = {
        "u": sample_normal,
        "z": sample_normal,
        "x": lambda d: 0.5 * d.z + cause_weight * d.u + d.normal(),
        "y": lambda d: 0.5 * d.x + 0.5 * d.z + outcome_weight * d.u + sample_error(d),
    }
    return Scenario(
        equations, [Arm(row_count)], 0.5, {"graph": "z -> x -> y; z -> y", "confounding": partial_r_squared}
    )
