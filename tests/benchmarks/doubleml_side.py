"""DoubleML with depth-3 LightGBM, for `benchmarks.doubleml_comparison`. It runs in DoubleML's Python.

Each line of standard input is a JSON object with the arguments of `fit_interval`, and gets one line of output.
"""

import json
import sys
import time
import warnings

import doubleml
import numpy as np
from lightgbm import LGBMClassifier, LGBMRegressor

LEARNER_OPTIONS = {"max_depth": 3, "n_jobs": 1, "verbose": -1}
FOLD_COUNT = 5
SCORES = {"ate": "ATE", "att": "ATTE"}


def fit_interval(covariates, x, y, estimand, seed):
    """Fit IRM for a binary `x`, and otherwise PLR. `covariates` has shape `(row, column)`."""
    covariates, x, y = (np.array(values, dtype=float) for values in (covariates, x, y))
    np.random.seed(seed)  # noqa: NPY002 (DoubleML draws its folds from the global generator.)
    started = time.process_time()
    data, regressor = doubleml.DoubleMLData.from_arrays(covariates, y, x), LGBMRegressor(**LEARNER_OPTIONS)
    if np.isin(x, (0, 1)).all():
        classifier = LGBMClassifier(**LEARNER_OPTIONS)
        outcome_learner = classifier if np.isin(y, (0, 1)).all() else regressor
        model = doubleml.DoubleMLIRM(data, outcome_learner, classifier, n_folds=FOLD_COUNT, score=SCORES[estimand])
    else:
        model = doubleml.DoubleMLPLR(data, regressor, regressor, n_folds=FOLD_COUNT)
    interval = model.fit().confint().to_numpy().ravel().tolist()
    return {"version": doubleml.__version__, "cpu_seconds": time.process_time() - started, "interval": interval}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        try:
            response = fit_interval(**json.loads(line))
        except ValueError as error:
            response = {"error": str(error)}
        print(json.dumps(response), flush=True)
