"""Independent sandwich intervals, from statsmodels and dense matrices."""

import numpy as np
import statsmodels.formula.api as smf
from scipy import stats


def compute_sandwich_df(design, column):
    """Bell and McCaffrey's, from the eigenvalues of the variance's quadratic form."""
    inverse = np.linalg.pinv(design)
    residual_maker = np.eye(len(design)) - design @ inverse
    form = residual_maker * (inverse[column] ** 2 / residual_maker.diagonal()) @ residual_maker
    eigenvalues = np.linalg.eigvalsh(form)
    return eigenvalues.sum() ** 2 / (eigenvalues**2).sum()


def compute_wider_interval(formula, frame, alpha=0.05, added=0.0, added_to_sandwich=0.0):
    fit = smf.ols(formula, frame).fit()
    df = compute_sandwich_df(fit.model.exog, fit.model.exog_names.index("x"))
    classical = stats.t.isf(alpha / 2, fit.df_resid) * np.sqrt(fit.bse["x"] ** 2 + added)
    sandwich = stats.t.isf(alpha / 2, df) * np.sqrt(fit.HC2_se["x"] ** 2 + added + added_to_sandwich)
    return fit.params["x"] + np.array([-1, 1]) * max(classical, sandwich)
