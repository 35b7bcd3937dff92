"""A cohort with many covariates, beside statsmodels and pyfixest, which are timed if they are installed."""

from importlib.util import find_spec

import numpy as np
import pandas as pd

import pplci
from tests.benchmarks.timing import measure

ROWS, NUMBERS, LEVELS = 100_000, [f"c{k}" for k in range(50)], 500
FORMULA = f"y ~ x + {' + '.join(NUMBERS)}"


def cohort():
    rng = np.random.default_rng(0)
    numbers, site = rng.normal(size=(ROWS, len(NUMBERS))), rng.integers(LEVELS, size=ROWS)
    confounding = numbers @ rng.normal(0, 0.2, len(NUMBERS)) + rng.normal(size=LEVELS)[site]
    x = confounding + rng.normal(size=ROWS)
    return pd.DataFrame(numbers, columns=NUMBERS).assign(
        site=[f"site {number}" for number in site], x=x, y=0.5 * x + confounding + rng.normal(size=ROWS)
    )


def ours(frame, method, **options):
    def answer():
        data = pplci.Dataset(frame, covariates=[*NUMBERS, "site"], **options)
        return pplci.effect(data, "x", "y", "x -> y", method=method)

    return answer


if __name__ == "__main__":
    frame = cohort()
    measure("pplci, default, printed", lambda: lambda: str(ours(frame, "auto")()), 3)
    measure("pplci, default, printed, clustered", lambda: lambda: str(ours(frame, "auto", cluster="site")()), 3)
    measure("pplci, two-stage", lambda: ours(frame, "two-stage"))
    if find_spec("pyfixest"):
        import pyfixest

        measure("pyfixest, HC1", lambda: lambda: pyfixest.feols(f"{FORMULA} | site", frame, vcov="HC1").confint())
    if find_spec("statsmodels"):
        import statsmodels.formula.api as smf

        measure(
            "statsmodels, HC1", lambda: lambda: smf.ols(f"{FORMULA} + C(site)", frame).fit(cov_type="HC1").conf_int()
        )
