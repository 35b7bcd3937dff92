"""Estimators: from an identified structure and the observations to a confidence set.

`effect` fits a regression of a problem, by `ols` or by `adaptive`, and returns an `Estimate`. One module for each
identification strategy turns estimates into sets: `adjustment`, `experiment`, `instruments` and `front_door`.
"""
