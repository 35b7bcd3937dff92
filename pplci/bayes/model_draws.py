"""Quantities of a known graph's PyMC model at each posterior draw: the effect, log densities and predictions."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.model.transform.conditioning import remove_value_transforms
from scipy import sparse

from pplci.arrays import Floats, Ints
from pplci.compiler.estimand_graph import InterventionalMeans
from pplci.compiler.g_formula import select_g_formula
from pplci.compiler.layout import Layout
from pplci.compiler.population import Population
from pplci.compiler.pymc_model import CompiledModel, NodeTerm, Purpose
from pplci.compiler.quadrature import QUADRATURE_ORDERS, count_grid_points
from pplci.errors import BudgetError, ModelError
from pplci.model.estimand import Estimand, InterventionalCurve
from pplci.numerics.pytensor_interpreter import compile_graph, disable_compiler
from pplci.problem.problem import Problem
from pplci.progress import track_progress

_SAMPLE_DIMS = ("chain", "draw")
_PILOT_DRAW_COUNT = 21
_QUADRATURE_TOLERANCE, _MAX_QUADRATURE_ERROR = 5e-3, 0.2
"""In posterior standard deviations of the estimand."""
_TOTAL_GRID_SIZE = 8_000_000
"""Draws times patterns times grid points. Beyond it, each draw evaluates a random subset of the patterns."""
_MIN_PATTERN_COUNT = 200
_MAX_BLOCK_COUNT = 1_000
"""The Bayesian bootstrap weights random blocks of independent units, which gives the average the same variance."""


def _iterate_draws(posterior: xr.Dataset, variables: Sequence[Any]) -> Iterator[dict[str, Floats]]:
    arrays = {each.name: posterior[each.name].transpose("chain", "draw", ...).values for each in variables}
    for index in np.ndindex(posterior.sizes["chain"], posterior.sizes["draw"]):
        yield {name: array[index] for name, array in arrays.items()}


def compute_effect_draws(
    problem: Problem, cause: str, outcome: str, estimand: Estimand, posterior: xr.Dataset, random_seed: int
) -> Floats:
    """Return `(draw, ...)`: the g-formula, in a population that the Bayesian bootstrap draws from the rows."""
    layout, rng = Layout(problem), np.random.default_rng(random_seed)
    g_formula = select_g_formula(problem, layout.ordered_nodes, cause, outcome, estimand)
    if not g_formula.has_effect and not isinstance(estimand, InterventionalCurve):
        return np.zeros(posterior.sizes["chain"] * posterior.sizes["draw"])
    compiled = CompiledModel(layout, Purpose.SAMPLING)
    means, points = (
        InterventionalMeans(compiled, g_formula, estimand),
        list(_iterate_draws(posterior, compiled.model.free_RVs)),
    )

    pilot_points = points[:: max(len(points) // _PILOT_DRAW_COUNT, 1)]
    coarse_rules = g_formula.build_rules(QUADRATURE_ORDERS[0], means.max_counts)
    pilot = np.array([means.estimate_roughly(point, coarse_rules) for point in pilot_points])
    if not np.isfinite(pilot).any():
        return np.full(len(points), np.nan)
    reference = pilot_points[np.nanargmin(np.abs(pilot - np.nanmedian(pilot)))]
    # The floor serves an estimand that the parameters hardly affect.
    spread = np.subtract(*np.nanquantile(pilot, [0.84, 0.16])) / 2 + 1e-9 * np.nanmax(np.abs(pilot))
    rules, error, population = means.select_quadrature(reference, _QUADRATURE_TOLERANCE * spread)
    if error > _MAX_QUADRATURE_ERROR * spread:
        raise BudgetError(
            f"The mean of {outcome!r} cannot be integrated accurately. Make more of the mechanisms linear."
        )

    blocks = _build_blocks(layout, population, rng)
    block_sizes, subset_size = (
        blocks.sum(axis=0),
        max(_TOTAL_GRID_SIZE // (len(points) * count_grid_points(rules)), _MIN_PATTERN_COUNT),
    )
    reference_means = means.compute_pattern_means(reference, population.row_indices, rules)
    reference_sums, member_patterns = reference_means @ blocks, population.row_patterns[population.row_patterns >= 0]

    def compute_means(point: dict[str, Floats]) -> Floats:
        block_weights = rng.exponential(size=len(block_sizes))
        block_weights /= block_weights @ block_sizes
        if len(population.weights) <= subset_size:
            return means.compute_pattern_means(point, population.row_indices, rules) @ (blocks @ block_weights)
        # With the reference as a control variate, a subset estimates only the small change from it.
        subset = rng.choice(member_patterns, subset_size)
        current = means.compute_pattern_means(point, population.row_indices[subset], rules).mean(axis=1)
        baseline, control = reference_sums @ block_weights, reference_means[:, subset].mean(axis=1)
        return baseline * current / control if estimand.null_value else baseline + current - control

    return estimand.evaluate(
        np.array([compute_means(point) for point in track_progress(points, "Averaging", len(points))])
    )


def _build_blocks(layout: Layout, population: Population, rng: np.random.Generator) -> sparse.csr_array:
    """Return `(pattern, block)`: the counts of rows. A block holds whole groups of the coarsest grouping, if any."""
    names = sorted({term.group for node in layout.nodes for term in node.group_terms})
    groupings: list[Ints] = [layout.problem.get_groups(name).codes for name in names]
    rows = np.flatnonzero(population.row_patterns >= 0)
    units = np.unique(min(groupings, key=np.max)[rows] if groupings else rows, return_inverse=True)[1]
    block_indices = (rng.permutation(units.max() + 1) % _MAX_BLOCK_COUNT)[units]
    return sparse.csr_array((np.ones(len(rows)), (population.row_patterns[rows], block_indices)))


def _iterate_log_densities(pymc_model: pm.Model, names: Sequence[str], posterior: xr.Dataset) -> Iterator[list[Floats]]:
    """Yield, for each draw, the elementwise log density of each of the variables `names`."""
    with disable_compiler():
        plain = remove_value_transforms(pymc_model)
        function = compile_graph(plain.value_vars, plain.logp([plain[name] for name in names], sum=False))
    for point in _iterate_draws(posterior, plain.value_vars):
        yield function(*point.values())


def compute_row_log_likelihood(problem: Problem, posterior: xr.Dataset) -> Floats:
    """Return `(draw, row)`: the joint log density of each row's observed values, given any unobserved ones."""
    compiled = CompiledModel(Layout(problem), Purpose.SAMPLING)
    total = np.zeros((posterior.sizes["chain"] * posterior.sizes["draw"], len(problem.data)))
    densities = _iterate_log_densities(compiled.model, list(compiled.observed_terms), posterior)
    for by_row, by_variable in zip(total, track_progress(densities, "Scoring rows", len(total)), strict=True):
        for term, log_density in zip(compiled.observed_terms.values(), by_variable, strict=True):
            by_row[term.row_indices] += log_density
    return total


def compute_log_prior(compiled: CompiledModel, posterior: xr.Dataset) -> xr.Dataset:
    """Return the log prior density of each parameter. Group effects and unobserved values are left out."""
    excluded = {*compiled.parameters.random_effects, *compiled.unobserved_terms}
    names = [variable.name for variable in compiled.model.free_RVs if variable.name not in excluded]
    by_variable = zip(*_iterate_log_densities(compiled.model, names, posterior), strict=True)
    templates = (posterior[name].transpose("chain", "draw", ...) for name in names)
    return xr.Dataset(
        {
            each.name: each.copy(data=np.reshape(values, each.shape))
            for each, values in zip(templates, by_variable, strict=True)
        }
    )


def _iterate_replicates(
    compiled: CompiledModel, points: Iterable[dict[str, Floats]], rng: np.random.Generator
) -> Iterator[list[Floats]]:
    """Yield, for each of `points`, a replicate of each observed term given its parents' observed values."""
    terms = list(compiled.observed_terms.values())
    outputs = (value for _, _, arguments, _ in terms for value in (*arguments[:2], *arguments.shape.values()))
    with disable_compiler():
        function = compile_graph(compiled.model.free_RVs, list(map(pt.as_tensor, outputs)))

    def draw_term(term: NodeTerm, values: Iterator[Floats]) -> Floats:
        arguments = next(values), next(values), {name: next(values) for name in term.arguments.shape}
        try:
            return term.family.draw(rng, *arguments)
        except ModelError, ValueError:
            # A draw from a wide prior can give a parameter that overflows.
            return np.full(len(term.row_indices), np.nan)

    for point in points:
        values = iter(function(*point.values()))
        yield [draw_term(term, values) for term in terms]


def draw_predictions(problem: Problem, pymc_model: pm.Model, parameters: xr.Dataset, random_seed: int) -> xr.Dataset:
    """Return the predictive group of the posterior or the prior `parameters`, given each node's observed parents."""
    layout = Layout(problem)
    if layout.correlated_errors:
        tree = xr.DataTree.from_dict({"posterior": parameters})
        options = {"random_seed": random_seed, "progressbar": False, "compile_kwargs": {"mode": "FAST_COMPILE"}}
        return pm.sample_posterior_predictive(tree, pymc_model, **options)["posterior_predictive"].to_dataset()
    compiled = CompiledModel(layout, Purpose.SAMPLING)
    points = _iterate_draws(parameters, compiled.model.free_RVs)
    replicates = zip(*_iterate_replicates(compiled, points, np.random.default_rng(random_seed)), strict=True)
    predictions = get_observed_data(pymc_model).expand_dims({name: parameters[name].values for name in _SAMPLE_DIMS})
    for (name, term), values in zip(compiled.observed_terms.items(), replicates, strict=True):
        encoded = term.family.encode(np.reshape(values, predictions[name].shape))
        dtype = predictions[name].dtype if np.isfinite(encoded).all() else float
        predictions[name] = predictions[name].copy(data=encoded.astype(dtype))
    return predictions


def draw_prior(problem: Problem, draw_count: int, random_seed: int) -> xr.Dataset:
    """Return the group `prior`, of the parameters and any unobserved values."""
    pymc_model = CompiledModel(Layout(problem), Purpose.SAMPLING).model
    names = [variable.name for variable in (*pymc_model.free_RVs, *pymc_model.deterministics)]
    options = {"var_names": names, "random_seed": random_seed, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    return pm.sample_prior_predictive(draw_count, pymc_model, **options)["prior"].to_dataset()


def replicate_columns(
    problem: Problem, posterior: xr.Dataset, draw_indices: Ints, row_indices: Ints, rng: np.random.Generator
) -> dict[str, Floats]:
    """Return, by variable, `(draw, row)`: replicates at `row_indices`, or NaN where a value was set or is missing."""
    layout, positions = Layout(problem), np.full(len(problem.data), -1)
    positions[row_indices] = np.arange(len(row_indices))
    # The unobserved values are variables by row, so a model that has any needs all rows.
    has_unobserved = layout.factors or layout.missing or problem.model.inexact_names
    compiled = CompiledModel(layout, Purpose.SAMPLING, row_mask=None if has_unobserved else positions >= 0)
    points = list(_iterate_draws(posterior, compiled.model.free_RVs))
    columns = {name: np.full((len(draw_indices), len(row_indices)), np.nan) for name in problem.data.variables}
    for index, replicates in enumerate(_iterate_replicates(compiled, (points[each] for each in draw_indices), rng)):
        for term, values in zip(compiled.observed_terms.values(), replicates, strict=True):
            term_positions = positions[term.row_indices]
            columns[term.column][index, term_positions[term_positions >= 0]] = values[term_positions >= 0]
    return columns


def get_constant_data(pymc_model: pm.Model) -> xr.Dataset:
    return _label_values(pymc_model, pm.backends.arviz.find_constants(pymc_model))


def get_observed_data(pymc_model: pm.Model) -> xr.Dataset:
    return _label_values(pymc_model, pm.backends.arviz.find_observations(pymc_model))


def _label_values(pymc_model: pm.Model, values: dict[str, np.ndarray]) -> xr.Dataset:
    variables = {name: (pymc_model.named_vars_to_dims[name], array) for name, array in values.items()}
    return xr.Dataset(
        variables, {name: list(pymc_model.coords[name]) for dims, _ in variables.values() for name in dims}
    )
