"""`noise="any"` and Laplace `split`: timings, and sets beside the bootstrap of the `lingam` package, if installed.

Run `python -m tests.benchmarks.noise [word ...]`. Words select the lines whose labels hold them all.
"""

import itertools
import time
from importlib.util import find_spec

import numpy as np

import pplci
from pplci.value_set import ValueSet
from tests.benchmarks.timing import is_selected, measure
from tests.support import noisy

RUNS, RESAMPLES = 20, 200


def one_set(size, distribution, model=noisy.ANY, probability=0.4, method="auto", rows=2000):
    values, _ = noisy.simulate_random_systems(np.random.default_rng(0), distribution, 1, size, rows, probability)
    return lambda: pplci.effect(noisy.build_observational_dataset(values), "X1", f"X{size}", model, method=method)


def any_noise(values, cause, outcome):
    result = pplci.effect(
        noisy.build_observational_dataset(values[None]), f"X{cause + 1}", f"X{outcome + 1}", noisy.ANY
    )
    return result, np.ptp(result.hull)


def lingam_bootstrap(values, cause, outcome):
    import lingam

    matrices = lingam.DirectLiNGAM().bootstrap(values.T, RESAMPLES).adjacency_matrices_
    ends = np.quantile(np.linalg.inv(np.eye(len(values)) - matrices)[:, outcome, cause], [0.025, 0.975])
    return ValueSet([tuple(ends)], False), np.ptp(ends)


def side_by_side(size, distribution):
    """On systems in which the effect is not 0."""
    cause, outcome = min(size - 2, 1), size - 1
    values, effects = noisy.simulate_random_systems(np.random.default_rng(0), distribution, 4 * RUNS, size, 2000)
    chosen = np.flatnonzero(effects[:, cause, outcome])[:RUNS]
    values, truths = values[chosen], effects[chosen, cause, outcome]
    for method in [any_noise, *[lingam_bootstrap] * bool(find_spec("lingam"))]:
        started = time.process_time()
        sets, widths = zip(*(method(one, cause, outcome) for one in values), strict=True)
        covers = np.mean([truth in one for truth, one in zip(truths, sets, strict=True)])
        ratios = widths / noisy.compute_known_order_width(values, cause, outcome)
        print(
            f"{method.__name__}, d={size}, {distribution}: covers {covers:.2f}, "
            f"width {np.median(ratios):.2f} times the known order's, "
            f"{(time.process_time() - started) / len(values):.3f} s a set",
            flush=True,
        )


if __name__ == "__main__":
    for (size, target), distribution in itertools.product(
        {6: None, 10: 3, 12: None, 14: None}.items(), ("laplace", "normal")
    ):
        measure(
            f"any noise, d={size}, n=2,000, {distribution} rows",
            lambda size=size, distribution=distribution: one_set(size, distribution),
            target,
        )
    laplace = pplci.Model(noise="laplace")
    measure("Laplace split, sparse, d=6, n=2,000", lambda: one_set(6, "laplace", laplace, 0.2, "split"), 10)
    for size, distribution in itertools.product((2, 5), list(noisy.LAWS)[:5]):
        if is_selected(f"lingam, d={size}, {distribution}"):
            side_by_side(size, distribution)
