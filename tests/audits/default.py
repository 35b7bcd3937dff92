"""Coverage and width of the default where the linear Gaussian model fails, and the level and power of the check.

Run `python -m tests.audits.default [replications] [word ...]`.
Only the families whose names contain a word are run.
"""

import itertools
from functools import partial

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from pplci.diagnostics.model_check import is_model_rejected
from pplci.estimators.classical import compute_classical_intervals
from pplci.methods.runner import METHODS, run_method
from pplci.methods.two_stage import TwoStage
from tests.audits import arguments
from tests.support import scenarios as s

ROW_COUNTS = (100, 300, 1000, 5000)
VALUES_PER_BATCH = 200_000


def sweep_strengths(build, strengths, row_counts=ROW_COUNTS):
    return {
        f"n={n}, {strength:g}": partial(build, n, strength) for n, strength in itertools.product(row_counts, strengths)
    }


def sweep_row_counts(build, row_counts=(200, 1000)):
    return {f"n={n}": partial(build, n) for n in row_counts}


FAMILIES = {
    **{
        f"hidden cause, {t}": sweep_strengths(partial(s.build_latent_confounder, trial=t), (0.3, 0.5, 1))
        for t in s.TRIALS
    },
    **{
        f"mismeasured confounder, {t}": sweep_strengths(partial(s.build_mismeasured_confounder, trial=t), (0.5, 1))
        for t in s.TRIALS
    },
    "uneven noise": sweep_strengths(s.build_heteroskedastic_errors, (0.3, 0.6, 1)),
    "uneven noise, open order": sweep_strengths(s.build_heteroskedastic_unknown_order, (0.1, 0.2, 0.4, 0.8)),
    "binary outcome": sweep_strengths(s.build_binary_outcome, (0.05, 0.15, 0.3, 0.5)),
    "rare events": sweep_strengths(s.build_rare_events, (0.01, 0.05, 0.1, 0.2), (300, 3000)),
    "sparse counts": sweep_strengths(s.build_sparse_counts, (0.02, 0.1, 0.3, 1), (300, 3000)),
    # The fraction of events runs from below the first of `_TAIL_EVENT_FRACTIONS` to above the second.
    "overdispersed counts": {
        f"n=300, {rate:g}": partial(s.build_sparse_counts, 300, 3 * rate, rate) for rate in (0.1, 0.2, 0.5, 1.2, 3)
    },
    "mostly zero": sweep_strengths(s.build_zero_inflated_outcome, (0.01, 0.05, 0.1, 0.3), (300, 3000)),
    "modifier that is set": sweep_strengths(s.build_intervened_modifier, (0.3, 1), (200, 1000)),
    "curved cause": sweep_strengths(s.build_quadratic_cause, (0.02, 0.04, 0.07, 0.1, 0.2, 0.4)),
    "curved cause of two": sweep_strengths(s.build_saturating_cause, (0.05, 0.1, 0.2, 0.4)),
    "cubic cause, constant dose": sweep_strengths(s.build_cubic_cause, (0.05, 0.1, 0.15, 0.2, 0.3)),
    "cubic cause, wide doses": sweep_strengths(partial(s.build_cubic_cause, dose=2, spread=2), (0.01, 0.03, 0.1)),
    "bounded hidden cause": sweep_strengths(s.build_bounded_confounder, (0.02, 0.1, 0.3)),
    "bounded hidden cause, uneven noise": sweep_strengths(
        partial(s.build_bounded_confounder, uneven=True), (0.02, 0.1, 0.3)
    ),
    "batch shift": sweep_strengths(s.build_batch_shift, (0.1, 0.2, 0.5, 1), (300, 1000)),
    "effect differs between people": sweep_row_counts(s.build_heterogeneous_effect),
    "jitter around a constant": sweep_row_counts(s.build_jittered_intervention),
    "ten weak conditions": sweep_row_counts(s.build_weak_interventions),
    "rows that also set the outcome": sweep_row_counts(s.build_intervened_outcome),
    "a further soft target": sweep_row_counts(s.build_additional_soft_target),
    "doses chosen from a covariate": sweep_row_counts(s.build_confounded_doses),
    "a coefficient on one row": sweep_row_counts(s.build_unit_leverage),
    **{
        f"linear, {name}": sweep_row_counts(partial(s.build_linear_scenario, errors=errors), ROW_COUNTS)
        for name, errors in s.ERRORS.items()
    },
    **{
        f"linear, {name}, observational": sweep_row_counts(
            partial(s.build_linear_scenario, errors=errors, targets=()), ROW_COUNTS
        )
        for name, errors in s.ERRORS.items()
    },
    **{
        f"power, {name}": sweep_strengths(partial(s.build_bounded_quadratic, errors), (0.05, 0.1, 0.2), [1000])
        for name, errors in s.ERRORS.items()
    },
}
COMPARED_METHODS = {"auto": METHODS["auto"], "classical": TwoStage(estimator=compute_classical_intervals)}


def measure_cell(family, cell, replications):
    scenario, parts = FAMILIES[family][cell](), []
    batch_size = max(VALUES_PER_BATCH // sum(arm.rows for arm in scenario.arms), 1)
    for seed, start in enumerate(range(0, replications, batch_size)):
        question = scenario.simulate_question(
            min(batch_size, replications - start), [seed, *f"{family} {cell}".encode()]
        )
        columns = {"check fails": is_model_rejected(question.problem)}
        for name, method in COMPARED_METHODS.items():
            answer = run_method(method, question)
            columns |= {name: answer.contains(scenario.truth)[:, 0], f"{name} width": answer.widths[:, 0]}
        parts.append(pd.DataFrame(columns))
    results = pd.concat(parts)
    return {"family": family, "cell": cell} | {
        name: np.median(column) if name.endswith("width") else column.mean() for name, column in results.items()
    }


if __name__ == "__main__":
    replications = arguments.get_replication_count(2000)
    cells = [(name, cell) for name in arguments.select_names(FAMILIES) for cell in FAMILIES[name]]
    table = pd.DataFrame(Parallel(-1)(delayed(measure_cell)(*cell, replications) for cell in cells))
    print(table.round(3).to_string(index=False))
    print("\nThe worst cell of each family\n")
    print(table.loc[table.groupby("family", sort=False)["auto"].idxmin()].round(3).to_string(index=False))
