"""Posteriors, warm, from a DataFrame, and NUTS beside the same model written row by row in PyMC."""

import time

import numpy as np

import pplci
from tests.benchmarks.timing import intervened, is_selected, measure, show
from tests.support.systems import TRIANGLE, build_dataset, build_digraph, simulate_triangle


def averaged(size, variances, probability):
    frame, model = intervened(size, 1000, 50, probability), pplci.Model(variances=variances)
    return lambda: pplci.posterior(build_dataset(frame), "X1", "X2", model).credible_set


def ours(frame):
    return pplci.posterior(build_dataset(frame), "X1", "X3", build_digraph(TRIANGLE), sampler="nuts").draws


def by_hand(frame):
    import pymc as pm

    with pm.Model():
        weights = {}
        for name, parents in {"X1": [], "X2": ["X1"], "X3": ["X1", "X2"]}.items():
            own = frame[frame["do"] != name]
            variance = pm.InverseGamma(f"variance {name}", (len(parents) + 3) / 2, frame[name].var() / 4)
            mean = pm.Normal(f"intercept {name}", frame[name].mean(), variance**0.5)
            for parent in parents:
                weights[parent, name] = pm.Normal(f"{parent} {name}", 0, (2 * variance / frame[parent].var()) ** 0.5)
                mean += weights[parent, name] * (own[parent] - frame[parent].mean()).to_numpy()
            pm.Normal(name, mean, variance**0.5, observed=own[name].to_numpy())
        pm.Deterministic("effect", weights["X1", "X3"] + weights["X1", "X2"] * weights["X2", "X3"])
        idata = pm.sample(1000, tune=500, chains=4, cores=1, random_seed=0, quiet=True)
    return idata.posterior["effect"].values


def nuts(sampler, rows):
    """The timed run has rows that the warming run did not see."""
    import arviz as az

    sampler(simulate_triangle(1, 30))
    frame, started = simulate_triangle(int(time.time()), rows // 5), time.perf_counter()
    draws = sampler(frame)
    elapsed = time.perf_counter() - started
    show(
        f"NUTS, {sampler.__name__}, n={rows:,}: {float(az.ess(np.array(draws))) / elapsed:.0f} effective draws/s",
        elapsed,
    )


if __name__ == "__main__":
    for size, target in ((12, 0.5), (18, 10)):
        for variances, probability in (("unequal", 0), ("unequal", 0.5), ("equal", 0.5)):
            label = f"averaged, {variances}, d={size}, edge probability {probability}"
            measure(label, lambda s=size, v=variances, p=probability: averaged(s, v, p), target)
    if is_selected("NUTS"):
        for sampler in (ours, by_hand):
            for rows in (1000, 100_000):
                nuts(sampler, rows)
