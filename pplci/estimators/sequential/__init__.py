"""The default's estimator of joint and natural effects: one adaptive regression for each stage of a sequence.

`settings` says which value each stage sets, `stage` fits one regression, and `fit` chains them.
"""
