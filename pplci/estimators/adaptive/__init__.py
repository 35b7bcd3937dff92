"""The default's doubly robust estimator: least squares on terms that are selected from the data, and then debiased.

`fit` runs these steps.

1. `contrast` and `population` decide what the estimand compares, and over which observations.
2. `search` adds terms to a `regression`, scored by the kernels of `scoring` and `products`. A term is a function of
   the cause (`cause_basis`) times up to three functions of single covariates (`features`).
3. `correction` moves that fit's weights toward inverse-propensity weights (`propensity`).
4. `inference` gives the estimate and its variance.
"""
