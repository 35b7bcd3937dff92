"""Posterior distributions of the estimands that the confidence sets cover."""
