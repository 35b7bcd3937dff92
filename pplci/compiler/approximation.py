"""A normal approximation to the posterior of each predictor, by least squares on a working response.

It gives samplers and optimizers their initial values and their scaling, and a nonlinear mechanism its default priors.
"""

from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from scipy.optimize import least_squares
from scipy.special import logsumexp

from pplci.arrays import Floats, Ints, Mask
from pplci.compiler.layout import LINK_SPREAD, Component, Layout, build_design, compute_partial_sd, has_natural_units
from pplci.model.level_families import Ordinal
from pplci.model.links import Link, Support
from pplci.model.node import MEAN, SCALE
from pplci.numerics.grouping import demean_by_group
from pplci.numerics.pytensor_interpreter import compile_graph, disable_compiler
from pplci.numerics.r_factor import merge_r_factors_per_replicate

WEAK_PRIOR_FACTOR = 5
"""A weakly informative prior's standard deviation is this multiple of the largest plausible magnitude."""
_VARIANCE_PRIOR_SAMPLE_SIZE = 3.0
"""The variance's prior has about the weight of this many observations."""
_LOGISTIC_SD = np.pi / np.sqrt(3)
_MIN_FACTOR_ERROR = 0.5
"""In units of the node's standard deviation. A factor's first guess fits its own proxies too well."""
_NONLINEAR_ROW_COUNT = 2_000
_RANDOM_START_COUNT = 240
_REFINED_START_COUNT = 10
_INTERIOR_FRACTION = 1e-3
"""A transform cannot reach a bound, so an estimate on one moves this fraction of the way to `Parameter.start`."""


class NormalApproximation(NamedTuple):
    mean: Floats
    covariance_root: Floats


class NonlinearEstimate(NamedTuple):
    value: float
    standard_error: float
    prior_sd: float
    """Of the default prior, which is centered at 0."""


class ComponentApproximation(NamedTuple):
    level: float
    level_error: float
    weights: NormalApproximation
    covariates: NormalApproximation
    """The coefficients of the dense columns."""
    fixed_effects: NormalApproximation
    """Of the absorbed covariate, with a standard deviation by level."""
    named: dict[str, NonlinearEstimate]
    error_sd: float
    """The residual standard deviation of the working response."""
    sample_size: float


def approximate_mechanism(layout: Layout, mechanism: int, row_mask: Mask | None = None) -> list[ComponentApproximation]:
    """Return an approximation for each of the mechanism's components, from the rows of `row_mask`."""
    main, *others = layout.components[mechanism]
    if mechanism in layout.sufficient_mechanisms:
        return [_approximate_from_statistics(layout, main)]
    row_indices = layout.select_rows(mechanism, row_mask)
    approximations = [_approximate_from_rows(layout, component, row_indices) for component in (main, *others)]
    return [
        approximation._replace(level=float(component.predictor.link.apply(approximations[0].error_sd)))
        if component.predictor.target == SCALE
        else approximation
        for component, approximation in zip((main, *others), approximations, strict=True)
    ]


def _solve_ridge(layout: Layout, component: Component, system: Floats, count: float) -> ComponentApproximation:
    """Regress with the prior as pseudo-observations.

    `system` is `(column, row)`: the constant, the weights' columns, any dense covariates, and last the response.
    """
    weight_count, strength_root = len(component.weights), np.sqrt(layout.model.priors.strength)
    covariate_roots = (
        layout.data.covariate_matrix.dense[: len(system) - weight_count - 2].std(axis=1) / WEAK_PRIOR_FACTOR
    )
    roots = [1.0, *(weight.precision_root for weight in component.weights), *covariate_roots]
    factor = np.linalg.qr(np.vstack((system.T, np.diag([*roots, strength_root * component.unit]))), mode="r")
    sample_size = count + _VARIANCE_PRIOR_SAMPLE_SIZE
    error_sd = abs(factor[-1, -1]) / np.sqrt(sample_size)
    node = layout.nodes[component.mechanism]
    if not system[-1].any() or not count:
        error_sd = LINK_SPREAD * component.unit
    elif not set(layout.factors).isdisjoint(node.parents):
        error_sd = max(error_sd, _MIN_FACTOR_ERROR * component.unit)
    inverse = np.linalg.inv(factor[:-1, :-1])
    coefficients = inverse @ factor[:-1, -1]

    def select_block(block: slice) -> NormalApproximation:
        return NormalApproximation(coefficients[block], error_sd * np.linalg.qr(inverse[block].T, mode="r").T)

    return ComponentApproximation(
        level=component.level_mean + coefficients[0],
        level_error=error_sd * (np.linalg.norm(inverse[0]) if system[0].any() else 1 / np.sqrt(sample_size)),
        weights=select_block(slice(1, 1 + weight_count)),
        covariates=select_block(slice(1 + weight_count, None)),
        fixed_effects=NormalApproximation(np.empty(0), np.empty(0)),
        named={},
        error_sd=float(error_sd),
        sample_size=sample_size,
    )


def _approximate_from_statistics(layout: Layout, component: Component) -> ComponentApproximation:
    """The R factor's columns serve as rows, so that a long table is not read again."""
    statistics, mechanism = layout.statistics, component.mechanism
    factor = merge_r_factors_per_replicate(statistics.factors, layout.statistics_regimes[[mechanism]])[0, 0]
    centered = factor[1:] - (layout.prior.location - statistics.shift[0])[:, None] * factor[0]
    variables = [*map(layout.data.index, layout.nodes[mechanism].parents), layout.get_variable(mechanism)]
    system = np.vstack((factor[0], centered[variables]))
    return _solve_ridge(layout, component, system, layout.degrees_of_freedom[mechanism])


def _compute_working_response(layout: Layout, component: Component, row_indices: Ints) -> Floats:
    """Return `(row,)`: the variable on about the scale of its main predictor. Other predictors get a constant."""
    node = layout.nodes[component.mechanism]
    family, values = node.family, layout.columns[node.name][row_indices]
    if component.predictor.target != MEAN or not row_indices.size:
        return np.full(len(values), component.level_mean)
    if has_natural_units(node):
        return values
    typical = family.estimate_predictor(values)
    if family.support is Support.LEVELS:
        is_ordered = isinstance(family, Ordinal) and values.std() > 0
        deviations = _LOGISTIC_SD * (values - values.mean()) / values.std() if is_ordered else np.zeros(len(values))
        return typical + deviations
    if family.link.default_parameter.upper == 1:
        if "n" in family.parent_arguments:
            values = values / np.maximum(layout.columns[family.parent_arguments["n"]][row_indices], 1)
        proportions = values / family.fixed_arguments.get("n", 1)
        mean = float(np.clip(proportions.mean(), 1e-3, 1 - 1e-3))
        slope = (family.link.apply(mean + 1e-4) - family.link.apply(mean - 1e-4)) / 2e-4
        return family.link.apply(mean) + slope * (proportions - mean)
    # A pseudo-count keeps the logarithm finite, and the factor undoes its attenuation of the slopes.
    magnitudes = np.abs(values)
    pseudo_count = 0.0 if magnitudes.all() else magnitudes.mean() / 2 or 1.0
    logarithms = np.log(magnitudes + pseudo_count)
    return typical + (logarithms - logarithms.mean()) * (1.5 if pseudo_count else 1.0)


def _approximate_from_rows(layout: Layout, component: Component, row_indices: Ints) -> ComponentApproximation:
    node, predictor, row_count = layout.nodes[component.mechanism], component.predictor, len(row_indices)
    inputs, response = layout.get_inputs(node, row_indices), _compute_working_response(layout, component, row_indices)
    named: dict[str, NonlinearEstimate] = {}
    design: Floats = np.empty((0, row_count))
    offset: Floats = np.zeros(row_count)
    if predictor.is_regression:
        names = [weight.name for weight in component.weights]
        design = build_design(predictor, names, inputs, row_count) - component.locations.reshape(-1, 1)
        offset = offset + predictor.build_offset(inputs)
    else:
        named, offset = _fit_nonlinear_mechanism(layout, component, inputs, response)
    covariates = layout.data.covariate_matrix
    dense = covariates.dense[: len(covariates.dense) * predictor.takes_covariates, row_indices]
    constant = np.full(row_count, float(predictor.intercept_name is not None or not predictor.is_regression))
    system = np.vstack((constant, design, dense, response - offset - component.level_mean))
    if covariates.absorbed is None or not predictor.takes_covariates:
        approximation = _solve_ridge(layout, component, system, row_count)
    else:
        codes, level_count = covariates.absorbed[row_indices], len(covariates.level_proportions)
        within = system.copy()
        if row_count:
            within[1:] = demean_by_group(system[1:], codes) + system[1:].mean(axis=1, keepdims=True)
        approximation = _solve_ridge(layout, component, within, row_count)
        fitted = [
            approximation.level - component.level_mean,
            *approximation.weights.mean,
            *approximation.covariates.mean,
        ]
        counts = np.bincount(codes, minlength=level_count) + 1
        means = np.bincount(codes, system[-1] - fitted @ system[:-1], level_count) / counts
        approximation = approximation._replace(
            fixed_effects=NormalApproximation(means, approximation.error_sd / np.sqrt(counts))
        )
    if predictor.target == MEAN and predictor.is_regression and node.family.link is Link.LOG and row_count:
        # The fitted means must average to the observed mean.
        variation = offset + approximation.weights.mean @ design + approximation.covariates.mean @ dense
        approximation = approximation._replace(level=response.mean() - logsumexp(variation) + np.log(row_count))
    return approximation._replace(named=named)


def _fit_nonlinear_mechanism(
    layout: Layout, component: Component, inputs: dict[str, Floats], response: Floats
) -> tuple[dict[str, NonlinearEstimate], Floats]:
    """Return each parameter's estimate, by least squares from many starts, and the fitted predictor, `(row,)`.

    A default prior allows the change that would move the predictor by several units if the other parameters adapted.
    That scales as the parameter does when any variable changes its units.
    """
    parameters = component.predictor.parameters
    symbolic_inputs, symbolic_parameters = (
        {name: pt.dvector() for name in inputs},
        {name: pt.dscalar() for name in parameters},
    )
    with disable_compiler():
        output = pt.as_tensor(component.predictor.build(symbolic_inputs, symbolic_parameters))
    function = compile_graph([*symbolic_inputs.values(), *symbolic_parameters.values()], [output])
    step = len(response) // _NONLINEAR_ROW_COUNT + 1
    parents, target = np.reshape(list(inputs.values()), (len(inputs), len(response)))[:, ::step], response[::step]
    declared, lower, upper = np.reshape(
        [(each.start, each.lower, each.upper) for each in parameters.values()], (-1, 3)
    ).T

    def compute_residuals(point: Floats) -> Floats:
        return (function(*parents, *point)[0] - target) / component.unit

    point, error_sd = declared, 1.0
    sensitivities: Floats = np.zeros(len(declared))
    with np.errstate(all="ignore"):
        starts = (
            [declared, *draw_nonlinear_starts(declared, target, parents, np.random.default_rng(0))]
            if target.size
            else []
        )
        starts = [start for start in starts if ((lower < start) & (start < upper)).all()] if parameters else []
        costs = np.array([np.square(compute_residuals(start)).sum() for start in starts])
        # The declared start is always refined.
        ranks = [rank for rank in dict.fromkeys([0, *costs.argsort()][: len(starts)]) if np.isfinite(costs[rank])]
        fits = []
        for rank in ranks[:_REFINED_START_COUNT]:
            options = {"x_scale": "jac", "diff_step": 1e-7, "max_nfev": 100, "gtol": None}
            try:
                fits.append(least_squares(compute_residuals, starts[rank], bounds=(lower, upper), **options))
            except ValueError, np.linalg.LinAlgError:
                continue  # The Jacobian left the formula's domain.
    if fits := [fit for fit in fits if np.isfinite(fit.jac).all()]:
        best = min(fits, key=lambda fit: fit.cost)
        point = np.where(best.active_mask == 0, best.x, best.x + _INTERIOR_FRACTION * (declared - best.x))
        sensitivities, error_sd = compute_partial_sd(best.jac.T), np.sqrt((2 * best.cost + 1) / (len(target) + 1))
    is_flat = sensitivities == 0
    changes = np.where(is_flat, np.maximum(np.abs(declared), 1), 1 / np.where(is_flat, 1, sensitivities))
    standard_errors = np.where(is_flat, changes, changes * error_sd / np.sqrt(len(response) + 1))
    prior_sds = WEAK_PRIOR_FACTOR * np.maximum(np.abs(point), changes)
    estimates = map(NonlinearEstimate, point.tolist(), standard_errors.tolist(), prior_sds.tolist(), strict=True)
    fitted = np.broadcast_to(function(*inputs.values(), *point)[0], len(response))
    return dict(zip(parameters, estimates, strict=True)), np.where(np.isfinite(fitted), fitted, response)


def draw_nonlinear_starts(
    declared: Floats, response: Floats, parents: Floats, rng: np.random.Generator
) -> list[Floats]:
    """Mix the `declared` starts with magnitudes from the data: the mean, standard deviations, slopes and rates.

    `response` is `(row,)`, and `parents` is `(parent, row)`.
    """
    deviations = np.array([response.std(), *parents.std(axis=1)])
    positive = deviations[deviations > 0]
    magnitudes = np.array([1.0, response.mean(), *deviations, *deviations[0] / positive, *1 / positive])
    starts = []
    for _ in range(_RANDOM_START_COUNT):
        # Most parameters take a magnitude from the data, with either sign but more often the magnitude's own.
        from_data = rng.choice(magnitudes, len(declared)) * rng.normal(0.5, 1.0, len(declared))
        uses_declared = rng.random(len(declared)) < 0.3
        starts.append(np.where(uses_declared, declared * rng.lognormal(0, 1, len(declared)), from_data))
    return starts
