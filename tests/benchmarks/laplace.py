"""Laplace errors without interventions: `split` beside the bootstrap of the `lingam` package, if installed."""

import time
from importlib.util import find_spec

import numpy as np

import pplci
from pplci.value_set import ValueSet
from tests.support.systems import build_dataset, simulate_observations

WEIGHT, RUNS = 0.8, 100


def split(frame):
    return pplci.effect(build_dataset(frame), "X1", "X2", pplci.Model(noise="laplace"), method="split")


def lingam_bootstrap(frame):
    import lingam

    matrices = lingam.DirectLiNGAM().bootstrap(frame[["X1", "X2"]].to_numpy(), 200).adjacency_matrices_
    return ValueSet([tuple(np.quantile(matrices[:, 1, 0], [0.025, 0.975]))], False)


if __name__ == "__main__":
    generators = map(np.random.default_rng, range(RUNS))
    frames = [
        simulate_observations(rng, np.array([[0, WEIGHT], [0, 0]]), {(): 2000}, noise=rng.laplace) for rng in generators
    ]
    for method in [split, *[lingam_bootstrap] * bool(find_spec("lingam"))]:
        method(frames[0])
        started = time.perf_counter()
        sets = [method(frame) for frame in frames]
        print(
            f"{method.__name__}: covers {np.mean([WEIGHT in s for s in sets]):.2f}, "
            f"excludes 0 {np.mean([0 not in s for s in sets]):.2f}, "
            f"width {np.mean([np.ptp(s.hull) for s in sets]):.3f}, {(time.perf_counter() - started) / RUNS:.2f} s a set"
        )
