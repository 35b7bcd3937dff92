"""The `Sample`: observations, the regimes and covariates that belong to them, and their sufficient statistics."""
