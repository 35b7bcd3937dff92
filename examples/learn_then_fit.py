"""Learning a graph and then fitting it misses the truth far more often than its 5% says."""

import pplci

study = {
    "model": "M2.1",
    "weight": [0.1, 0.2, 0.5],
    "n": 100,
    "observational": 0.4,
    "methods": ["learn-then-fit", "two-stage"],
    "replications": 5000,
}
print(pplci.run_study(study, workers=1)[["weight", "method", "coverage", "coverage_error", "width"]].round(3))
