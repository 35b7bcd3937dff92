"""Coverage and width under `noise="any"`, where it breaks, and the level and power of the check of declared families.

Run `python -m tests.audits.noise [replications] [part ...]`. The parts are the keys of `PARTS`.
"""

import itertools
from functools import partial

import numpy as np
import pandas as pd

import pplci
from pplci.diagnostics.model_check import is_model_rejected
from pplci.methods.runner import METHODS, run_method
from pplci.problem.question import Question
from tests.audits import arguments
from tests.support import noisy, scenarios
from tests.support.noisy import compute_known_order_width

VALUES_PER_BATCH = 1_000_000


def iterate_batches(replications, value_count, name):
    """The number of replicates in each batch, and its random generator."""
    batch_size = max(VALUES_PER_BATCH // value_count, 1)
    for start in range(0, replications, batch_size):
        yield min(batch_size, replications - start), np.random.default_rng([start, *name.encode()])


def measure_random_systems(distribution, variable_count, row_count, replications):
    """About the second variable's effect on the last, and the reverse. With two variables, the first's."""
    cause, outcome, parts = min(variable_count - 2, 1), variable_count - 1, []
    for count, rng in iterate_batches(
        replications, variable_count * row_count, f"{distribution} {variable_count} {row_count}"
    ):
        values, effects = noisy.simulate_random_systems(rng, distribution, count, variable_count, row_count)
        pair, truth = (f"X{cause + 1}", f"X{variable_count}"), effects[:, cause, outcome]
        question = Question.pose(noisy.build_observational_dataset(values), [pair, pair[::-1]], noisy.ANY)
        answer = run_method(METHODS["auto"], question)
        covers = answer.contains(np.column_stack((truth, 0 * truth)))
        ratio = answer.widths[:, 0] / compute_known_order_width(values, cause, outcome)
        columns = {
            "covers": covers[:, 0],
            "reverse covers": covers[:, 1],
            "check fails": is_model_rejected(question.problem),
        }
        where_real = {"keeps zero": answer.zero[:, 0], "width ratio": ratio}
        parts.append(pd.DataFrame(columns | {k: np.where(truth != 0, v, np.nan) for k, v in where_real.items()}))
    results = pd.concat(parts)
    return results.mean().to_dict() | {"width ratio": results["width ratio"].median()}


def audit_widths(replications):
    for variable_count, distribution in itertools.product((2, 5), list(noisy.LAWS)[:6]):
        yield {"d": variable_count, "n": 2000, "law": distribution} | measure_random_systems(
            distribution, variable_count, 2000, replications
        )


def audit_extreme_cases(replications):
    """Few rows, extreme distributions, and more variables."""
    for (variable_count, row_count), distribution in itertools.product(((2, 60), (4, 200), (8, 500)), noisy.LAWS):
        yield {"d": variable_count, "n": row_count, "law": distribution} | measure_random_systems(
            distribution, variable_count, row_count, replications // (1 + variable_count // 3)
        )


def measure_scenario(scenario, name, replications):
    parts = []
    for count, rng in iterate_batches(replications, 4 * sum(arm.rows for arm in scenario.arms), name):
        data, columns = scenario.simulate_dataset(count, rng), {}
        for label, model in (("", noisy.ANY), ("undeclared ", pplci.Model())):
            question = Question.pose(data, [("x", "y")], model)
            answer = run_method(METHODS["auto"], question)
            columns |= {f"{label}covers": answer.contains(scenario.truth)[:, 0], f"{label}width": answer.widths[:, 0]}
            columns[f"{label}check fails"] = is_model_rejected(question.problem)
        parts.append(pd.DataFrame(columns))
    return {"cell": name} | {k: v.median() if "width" in k else v.mean() for k, v in pd.concat(parts).items()}


def audit_violations(replications):
    """Systems without independent noise in any order."""
    violations = {
        noisy.build_heteroskedastic_pair: (0.1, 0.3, 1),
        noisy.build_nonlinear_pair: (0.03, 0.1, 0.3),
        noisy.build_confounded_pair: (0.3, 0.6, 1),
        noisy.build_confounded_null_pair: (0.2, 0.5),
        noisy.build_mismeasured_pair: (0.5, 1),
    }
    for (build, strengths), distribution, row_count in itertools.product(
        violations.items(), ("laplace", "gamma", "normal"), (300, 2000)
    ):
        for strength in strengths:
            name = f"{build.__name__} {strength}, {distribution}, n={row_count}"
            yield measure_scenario(build(distribution, row_count, strength), name, replications // 2)


def audit_experiments(replications):
    """With interventions, where the likelihood's order test is used too."""
    for (distribution, errors), row_count in itertools.product(scenarios.ERRORS.items(), (200, 1000)):
        yield measure_scenario(
            scenarios.build_linear_scenario(row_count, errors), f"linear, {distribution}, n={row_count}", replications
        )
    for build, strength, row_count in itertools.product(
        (scenarios.build_cubic_cause, scenarios.build_quadratic_cause, scenarios.build_heteroskedastic_unknown_order),
        (0.1, 0.2),
        (300, 1000),
    ):
        yield measure_scenario(build(row_count, strength), f"{build.__name__} {strength}, n={row_count}", replications)


def simulate_with_covariates(rng, distribution, rows_per_level):
    """600 rows of x -> y, which both depend on a skewed number and on a batch."""
    batch, age = np.arange(600) // rows_per_level, rng.lognormal(size=600)
    offset = age + rng.normal(0, 2, 600)[batch]
    x = offset + noisy.LAWS[distribution](rng, 600)
    frame = pd.DataFrame({"x": x, "y": 0.8 * x - 2 * offset + noisy.LAWS[distribution](rng, 600), "age": age})
    return pplci.Dataset(frame.assign(batch=pd.Categorical(batch)), covariates=["age", "batch"])


def audit_covariates(replications):
    for distribution, rows_per_level in itertools.product(("uniform", "lognormal", "normal"), (3, 50)):
        simulate = partial(simulate_with_covariates, np.random.default_rng(0), distribution, rows_per_level)
        sets = [pplci.effect(simulate(), "x", "y", noisy.ANY) for _ in range(replications // 4)]
        rates = np.mean([(0.8 in s, s.structural_zero, s.model_check.failed) for s in sets], axis=0)
        yield {"law": distribution, "rows a level": rows_per_level} | dict(
            zip(("covers", "keeps zero", "check fails"), rates, strict=True)
        )


def audit_families(replications):
    """The check of declared families and means: its level where they are right, and its power where they are not."""

    def build_additive_sampler(distribution):
        return lambda rng, x: 0.8 * x + noisy.LAWS[distribution](rng, len(x))

    def build_count_sampler(alpha, intercept=1.0, curvature=0.0):
        return lambda rng, x: rng.poisson(
            np.exp(intercept + x / 2 + curvature * x * x) * rng.gamma(alpha, 1 / alpha, len(x))
        )

    cells = {
        "right: laplace": ("laplace", build_additive_sampler("laplace")),
        "right: student-t": ("student-t", build_additive_sampler("t(3)")),
        "right: counts": ("count", build_count_sampler(1e9)),
        "right: rare counts": ("count", build_count_sampler(1e9, intercept=-3)),
        "right: negative-binomial": ("negative-binomial", build_count_sampler(2)),
        "right: binary": ("binary", lambda rng, x: rng.random(len(x)) < 1 / (1 + np.exp(1 - x))),
        "wrong: uniform as laplace": ("laplace", build_additive_sampler("uniform")),
        "wrong: normal as laplace": ("laplace", build_additive_sampler("normal")),
        "wrong: overdispersed counts": ("count", build_count_sampler(4)),
        "wrong: curved counts": ("count", build_count_sampler(1e9, curvature=-0.2)),
    }
    rng = np.random.default_rng(0)
    for name, (family, outcome) in cells.items():
        x = rng.normal(size=(replications, 400))
        values = np.stack((x, [outcome(rng, one) for one in x]), axis=1)
        model = pplci.Model("X1 -> X2", noise={"X2": family})
        problem = Question.pose(
            noisy.build_observational_dataset(values), [("X1", "X2")], model, contrast=(0, 1)
        ).problem
        yield {"cell": name, "check fails": is_model_rejected(problem).mean()}
    values, _ = noisy.simulate_random_systems(rng, "laplace", replications, 3, 400)
    problem = Question.pose(
        noisy.build_observational_dataset(values), [("X1", "X2")], pplci.Model(noise="laplace")
    ).problem
    yield {"cell": "right: laplace, three variables in open order", "check fails": is_model_rejected(problem).mean()}


PARTS = {
    "widths": audit_widths,
    "stress": audit_extreme_cases,
    "experiments": audit_experiments,
    "covariates": audit_covariates,
    "breaks": audit_violations,
    "families": audit_families,
}

if __name__ == "__main__":
    replications = arguments.get_replication_count(1000)
    for name in arguments.select_names(PARTS):
        print(f"\n{name}\n{pd.DataFrame(PARTS[name](replications)).round(3).to_string(index=False)}", flush=True)
