"""Goodness of fit: whether the model explains the data, and where it does not."""
