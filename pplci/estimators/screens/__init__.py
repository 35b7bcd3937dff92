"""The experiment estimator for many causes and outcomes at once, with no model and no search.

Influence values for up to 250 million pairs do not fit in memory, so the fast paths here fill an `Estimate` with
moments only. `fit.fit_separately` is the general path, and the tests compare each fast path with it.
"""
