"""The posterior of a known graph: exact draws for the conjugate mechanisms, and NUTS for the others.

The mechanisms' parameters are independent a posteriori, unless they share a variance, an error or unobserved values.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from scipy.linalg import solve_triangular

from pplci.arrays import Floats
from pplci.bayes.conjugate import ConjugatePosterior
from pplci.bayes.draws import Draws, draw_covariate_coefficients
from pplci.bayes.labels import label_draws, read_draws
from pplci.compiler.correlated_errors import CorrelatedErrors
from pplci.compiler.layout import Layout, build_design
from pplci.problem.question import Question


def sample_known_graph(
    question: Question, options: Mapping[str, Any], *, only_nuts: bool
) -> tuple[Draws, dict[str, xr.Dataset]]:
    """Return the draws, and ArviZ's groups with every free variable of `to_pymc`. `options` go to `pm.sample`."""
    problem, rng = question.problem, np.random.default_rng(question.random_seed)
    layout = Layout(problem, sufficient=True)
    exact = [] if only_nuts else layout.conjugate_mechanisms
    if sampled := [mechanism for mechanism in range(len(layout.nodes)) if mechanism not in exact]:
        from pplci.bayes.nuts import run_nuts

        groups = run_nuts(layout, sampled, {"random_seed": question.random_seed, **options})
    else:
        groups = {"posterior": xr.Dataset(coords={"chain": range(options["chains"]), "draw": range(options["draws"])})}
    posterior = groups["posterior"].drop_vars("reference_level", errors="ignore")
    draws = read_draws(layout, posterior)
    if linear := [mechanism for mechanism in exact if mechanism in layout.gaussian_mechanisms]:
        conjugate = ConjugatePosterior(question).draw(draws.edges, len(draws.weights), rng)
        for field in ("weights", "intercepts", "scales"):
            getattr(draws, field)[..., linear] = getattr(conjugate, field)[..., linear]
    for mechanism in (mechanism for mechanism in exact if mechanism not in linear):
        draws.named_parameters[mechanism], draws.scales[:, mechanism] = _draw_regression(
            layout, mechanism, len(draws.weights), rng
        )
    if layout.correlated_errors and "coupling" in posterior:
        draws = _add_error_correlations(draws, layout.correlated_errors, posterior["coupling"].values)
    draws = draw_covariate_coefficients(problem, draws, layout.sufficient_mechanisms, rng)
    unsampled = sorted({*exact, *layout.sufficient_mechanisms})
    return draws, groups | {"posterior": _complete_posterior(Layout(problem), posterior, draws, unsampled)}


def _draw_regression(
    layout: Layout, mechanism: int, draw_count: int, rng: np.random.Generator
) -> tuple[dict[str, Floats], Floats]:
    """Draw the coefficients, by name, and the scale of a normal regression from its conjugate posterior."""
    node, (component,), rows = layout.nodes[mechanism], layout.components[mechanism], layout.select_rows(mechanism)
    predictor, inputs, names = (
        component.predictor,
        layout.get_inputs(node, rows),
        [each.name for each in component.weights],
    )
    design = build_design(predictor, names, inputs, len(rows)).T - component.locations
    response = layout.columns[node.name][rows] - predictor.build_offset(inputs) - component.level_mean
    observations = np.column_stack((np.full(len(rows), float(component.has_level)), design, response))
    # The prior is a pseudo-observation for each coefficient, and one that gives the inverse gamma's rate.
    response_root = layout.prior.precision_root[layout.get_variable(mechanism)]
    roots = [1.0, *(weight.precision_root for weight in component.weights), response_root]
    factor = np.linalg.qr(np.vstack((observations, np.diag(roots))), mode="r")
    shape = layout.prior.compute_variance_shape(len(names)) + len(rows) / 2
    scales = np.abs(factor[-1, -1]) / np.sqrt(2 * rng.gamma(shape, size=draw_count))
    deviations = scales * rng.standard_normal((len(names) + 1, draw_count))
    coefficients = solve_triangular(factor[:-1, :-1], factor[:-1, -1:] + deviations)
    named = dict(zip(names, coefficients[1:], strict=True))
    if component.has_level:
        named["intercept"] = component.level_mean + coefficients[0] - component.locations @ coefficients[1:]
    return named, scales


def _complete_posterior(layout: Layout, posterior: xr.Dataset, draws: Draws, mechanisms: Sequence[int]) -> xr.Dataset:
    """Add the parameters of `mechanisms` that NUTS did not sample."""
    if not mechanisms:
        return posterior
    added = xr.Dataset(*label_draws(layout, draws, mechanisms, posterior.sizes["chain"]))
    coords = layout.build_coords(range(len(layout.nodes)))
    posterior, added = (
        each.reindex({name: coords[name] for name in coords if name in each.dims}) for each in (posterior, added)
    )
    return posterior.assign({name: posterior.get(name, values).fillna(values) for name, values in added.items()})


def _add_error_correlations(draws: Draws, errors: CorrelatedErrors, couplings: Floats) -> Draws:
    """Return `draws` with the errors' marginal scales and correlations."""
    variances = draws.scales[:, errors.mechanisms] ** 2
    roots = errors.compute_cholesky_factor(couplings.reshape(len(variances), -1), variances)
    covariance, members = roots @ roots.swapaxes(1, 2), errors.mechanisms.argsort()
    scales = np.sqrt(covariance.diagonal(axis1=1, axis2=2))
    # The mask removes the rounding error of uncorrelated pairs.
    is_nonzero = errors.is_correlated | np.eye(len(members), dtype=bool)
    correlations = covariance / scales[:, None] / scales[:, :, None] * is_nonzero
    return draws._replace(scales=scales[:, members], correlations=correlations[:, members[:, None], members])
