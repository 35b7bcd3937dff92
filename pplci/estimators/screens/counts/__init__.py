"""The experiment estimator for raw counts: each arm's rate over the rate that a regression of the controls predicts."""
