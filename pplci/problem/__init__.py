"""A model bound to a dataset, and the questions that methods answer about it."""
