"""A dose-response curve of the compiled likelihood, on a known graph. This module loads PyMC."""

import numpy as np
from scipy.special import chdtri

from pplci.answers.band import Band, compute_pointwise_alpha
from pplci.arrays import Floats, Mask
from pplci.errors import UnsolvedError
from pplci.estimators.profile.compiled import EstimandFit
from pplci.likelihood.gaussian.chains import CONVERGENCE_FAILURE_NOTE
from pplci.numerics.newton import SMOOTHING_WIDTHS, Curvature
from pplci.problem.question import Question
from pplci.progress import track_progress


def _fit_curve(question: Question, row_mask: Mask | None) -> EstimandFit:
    cause, outcome = question.pairs[0].tolist()
    return EstimandFit(question.problem, question, (cause, outcome), row_mask)


def estimate_curve(question: Question) -> Floats:
    """`(value,)`: the maximum-likelihood estimate of `question.estimand`, a curve. Raises `UnsolvedError`."""
    return _fit_curve(question, None).means_and_influence[0]


def profile_curve(question: Question, split: tuple[Mask, float] | None) -> Band:
    """The range of each mean of `question.estimand` over one likelihood region, so that all hold at once.

    `split` is the evaluation mask and the critical value of the split test, whose region holds the true parameters.
    Without it, the threshold is the sup-t critical value of the estimates, which is lower than the region's own.
    """
    value_count = len(question.estimand.intervention_values)
    try:
        fit = _fit_curve(question, split and split[0])
        if split:
            training = _fit_curve(question, ~split[0])
            threshold = split[1] + fit.fit.compute_excess_deviance(training.fit)
        else:
            threshold = float(chdtri(1, compute_pointwise_alpha(_compute_covariance(fit), question.alpha)))
        bounds, has_failed = np.empty((2, value_count)), False
        for index in track_progress(range(value_count), "Profiling each dose", value_count):
            mean = fit.select_element(index)
            factor = mean.compute_population_factor() * (1 if split else mean.compute_small_sample_factor(threshold))
            endpoints = np.ravel(mean.profile.compute_intervals(threshold * factor))
            bounds[:, index] = endpoints.min(), endpoints.max()
            has_failed |= mean.profile.has_failed
    except UnsolvedError as error:
        return Band.build_unbounded(value_count, str(error))
    margin, notes = fit.estimand_graph.quadrature_error, (CONVERGENCE_FAILURE_NOTE,) * has_failed
    return Band(fit.means_and_influence[0], bounds[0] - margin, bounds[1] + margin, notes)


def _compute_covariance(fit: EstimandFit) -> Floats:
    """`(value, value)`: by the delta method, with the sampling error of the average over rows."""
    (means, influence), objective, point = fit.means_and_influence, fit.fit.objective, fit.fit.point
    quantity = objective.graph.compile_quantity(fit.estimand_graph.value)
    gradients = np.array([quantity.select_element((index,), means.shape)(point)[1] for index in range(len(means))])
    information = Curvature(-objective.differentiate(point, SMOOTHING_WIDTHS[0]).hessian)
    return gradients @ np.transpose([information.solve(each) for each in gradients]) + influence @ influence.T
