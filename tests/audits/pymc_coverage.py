"""Coverage and width of `profile_likelihood`. Run `python -m tests.audits.pymc_coverage [replications] [word ...]`."""

from functools import partial

import numpy as np
import pymc as pm

import pplci
from tests.audits import arguments
from tests.support import pymc_models as models


def draw_regular(build, variable, truth, rng):
    """The numbers of rows and groups are random, from those at which the result stops warning of a small sample."""
    table = models.simulate_table(int(rng.integers(80, 400)), int(rng.integers(30, 40)), rng)
    return build(table), variable, truth


def draw_mixture(rng):
    """The second component's weight is 0 in half of the runs, and its mean is then not identified."""
    weight = rng.choice([0, 0.3])
    with pm.Model() as model:
        estimated = pm.Uniform("weight")
        observed = rng.normal(2 * (rng.random(100) < weight))
        pm.NormalMixture("y", [1 - estimated, estimated], [0, pm.Uniform("mean", 1, 4)], 1, observed=observed)
    return model, "weight", weight


def draw_boundary(rng):
    """A meta-analysis whose between-study standard deviation is 0."""
    errors = rng.uniform(0.5, 2, rng.integers(6, 30))
    with pm.Model() as model:
        studies = pm.Normal("studies", pm.Normal("mean"), pm.HalfNormal("sd"), shape=len(errors))
        pm.Normal("y", studies, errors, observed=rng.normal(1, errors))
    return model, "sd", 0


def draw_sinusoid(row_count, rng):
    """The likelihood has many maxima in the frequency."""
    frequency, times = rng.uniform(1, 5.5), rng.uniform(0, 10, row_count)
    with pm.Model() as model:
        wave = pm.HalfNormal("amplitude") * pm.math.sin(pm.Uniform("frequency", 0.5, 6) * times + pm.Normal("phase"))
        pm.Normal("y", wave, pm.HalfNormal("sd"), observed=rng.normal(np.sin(frequency * times + 1), 0.5))
    return model, "frequency", frequency


CELLS = {
    **{
        f"lrt {name}": partial(draw_regular, getattr(models, f"build_{name}"), "slope", models.SLOPE)
        for name in ("poisson", "logistic", "gamma", "censored", "ordinal")
    },
    "lrt saturating": partial(draw_regular, models.build_saturating, "half", 1.5),
    "lrt linear mixed": partial(draw_regular, models.build_linear_mixed, "group_sd", models.GROUP_SD),
    "lrt logistic mixed": partial(draw_regular, models.build_logistic_mixed, "slope", models.SLOPE),
    "lrt sinusoid short": partial(draw_sinusoid, 200),
    "lrt sinusoid long": partial(draw_sinusoid, 50_000),  # The random starts use a subsample.
    "split mixture": draw_mixture,
    "split boundary": draw_boundary,
}


def main():
    print("| Test and model | Coverage | Median width | Failed solves | Misses by over a width |\n|" + " --- |" * 5)
    for name in arguments.select_names(CELLS):
        runs = []
        for seed in range(arguments.get_replication_count(200)):
            model, variable, truth = CELLS[name](np.random.default_rng([seed, *name.encode()]))
            result = pplci.profile_likelihood(model, variable, method=name.split()[0], random_seed=seed)
            distance = abs(np.clip(truth, *result.hull) - truth)
            runs.append((truth in result, np.ptp(result.hull), not result.converged, distance))
        covered, widths, failed, distances = np.transpose(runs)
        counts = f"{failed.sum():.0f} | {(distances > widths).sum()}"
        print(f"| {name} | {covered.mean():.3f} | {np.median(widths):.2g} | {counts} |", flush=True)


if __name__ == "__main__":
    main()
