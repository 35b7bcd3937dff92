"""For each family, a system `x <- z -> y <- x` with known parameters, as the text of a model file."""

import pplci

OUTCOMES = {
    "normal": 'noise = "normal"',
    "student-t": 'noise = "student-t"\nvalues = { nu = 4 }',
    "binary": 'noise = "binary"',
    "poisson": 'noise = "poisson"',
    "negative-binomial": 'noise = "negative-binomial"\nvalues = { alpha = 2 }',
    "gamma": 'noise = "gamma"\nvalues = { alpha = 2 }',
    "lognormal": 'noise = "lognormal"\nvalues = { sigma = 0.6 }',
    "weibull": 'noise = "weibull"\nvalues = { alpha = 1.5 }',
    "beta": 'noise = "beta"\nvalues = { nu = 8 }',
    "binomial": "trials = 10",
    "ordinal": 'noise = "ordinal"\nvalues = { cutpoints = [-1, 0, 1.5] }',
    "categorical": """noise = "categorical"
        levels = ["a", "b", "c"]
        values = { "logit[c].weight[x]" = -0.5, "logit[c].weight[z]" = 0.2 }""",
    "zero-inflated-poisson": 'noise = "zero-inflated-poisson"\nintercept = 1\nvalues = { psi = 0.7 }',
    "zero-inflated-negative-binomial": """noise = "zero-inflated-negative-binomial"
        intercept = 1.5
        values = { psi = 0.7, alpha = 3 }""",
    "hurdle-gamma": 'noise = "hurdle-gamma"\nvalues = { psi = 0.7, alpha = 2 }',
    "censored normal": "censoring = { upper = 0.8 }",
    "censored weibull": 'noise = "weibull"\ncensoring = { event = "observed" }\nvalues = { alpha = 1.5 }',
    "Wald": 'noise = "Wald"\nvalues = { lam = 3 }',
}
"""The fields of the node y, apart from its weights."""

_TEMPLATE = """
graph = "x ~ z; y ~ x + z{terms}"

[nodes.x]
noise = "binary"
weights = {{ z = 0.8 }}

[nodes.y]
weights = {{ x = 0.5, z = 0.3 }}
{outcome}
"""


def load_system(directory, outcome, terms=""):
    """`outcome` holds the fields of y, and `terms` continues its formula."""
    path = directory / "system.toml"
    path.write_text(_TEMPLATE.format(outcome=outcome, terms=terms))
    return pplci.Model.load(path)


def get_outcome_name(family):
    return "y=b" if family == "categorical" else "y"
