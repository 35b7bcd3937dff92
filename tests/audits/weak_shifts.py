"""Both sides of the trade-off in `estimators/arm_comparison.py`: weak soft arms, and hard arms with natural doses.

Run `python -m tests.audits.weak_shifts [replications]`. `soft` is unset.
"""

import numpy as np
import pandas as pd

import pplci
from tests.audits import arguments
from tests.support.scenarios import Arm, Scenario, build_latent_confounder, sample_normal

ARM_SIZE = 100


def build_knockdown(shift_z, confounding):
    """The arm is marked as hard, and shifts the cause by `shift_z` standard errors."""
    shift = shift_z * np.sqrt(2 * 2 / ARM_SIZE)
    equations = {
        "u": sample_normal,
        "x": lambda v: v.u + v.normal(),
        "y": lambda v: 0.5 * v.x + confounding * v.u + v.normal(),
    }
    return Scenario(equations, [Arm(ARM_SIZE), Arm(ARM_SIZE, {"x": lambda v: v.u + v.normal() - shift})], 0.5)


def measure_order_cost(rng, size=4, row_count=600):
    """The width over that with `soft=False`, in a random DAG with hard arms on both variables outside the pair."""
    weights = np.triu(rng.uniform(0.3, 0.8, (size, size)) * (rng.random((size, size)) < 0.6), 1)
    names, target = rng.permutation(["x", "y", "a", "b"]), rng.choice(["", "a", "b"], row_count)
    values = rng.normal(size=(row_count, size))
    for node, name in enumerate(names):
        values[:, node] += (target != name) * (values @ weights[:, node])
    frame = pd.DataFrame(values, columns=names).assign(do=target)
    width, declared_width = (
        np.ptp(pplci.effect(pplci.Dataset(frame, intervention="do", soft=soft), "x", "y").hull)
        for soft in (None, False)
    )
    return max(width, 1e-9) / max(declared_width, 1e-9)


if __name__ == "__main__":
    count = arguments.get_replication_count(1000)
    for confounding in (0.3, 0.7, 3):
        for shift_z in (0, 1.25, 2.5, 3, 4):
            sets = build_knockdown(shift_z, confounding).evaluate_coverage(count, seed=[int(4 * shift_z), 24])
            print(
                f"confounding {confounding:3g}, shift {shift_z:4g}: coverage {sets.covers.mean():.3f}, "
                f"width {sets.width.median():.2f}, unbounded {np.isinf(sets.width).mean():.3f}",
                flush=True,
            )
    for confounding in (0, 0.3, 1):
        scenario = build_latent_confounder(1000, confounding)
        sets, declared = (scenario._replace(is_hard_declared=value).evaluate_coverage(count) for value in (False, True))
        ratios = sets.width / declared.width
        print(
            f"standard normal doses, confounding {confounding:3g}: coverage {sets.covers.mean():.3f}, median cost "
            f"{ratios.median():.2f}, doubled {np.mean(ratios > 2):.3f}, unbounded {np.isinf(ratios).mean():.3f}"
        )
    costs = [measure_order_cost(np.random.default_rng(seed)) for seed in range(count // 8)]
    print(
        f"hard arms on other variables: median cost {np.median(costs):.2f}, doubled {np.mean(np.greater(costs, 2)):.3f}"
    )
