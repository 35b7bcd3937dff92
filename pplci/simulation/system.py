"""Structural causal models with values for all their parameters, and simulation from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, compress, pairwise
from typing import TYPE_CHECKING

import numpy as np

from pplci.arrays import Floats, Ints
from pplci.data.context import Context
from pplci.data.storage import Block
from pplci.dataset.dataset import Dataset
from pplci.errors import BudgetError, ModelError, check_keywords, require_count, require_seed, suggest_name
from pplci.graph.matrices import build_adjacency_matrix, sort_topologically
from pplci.io.graphs.conversion import GraphLike, as_frozen_networkx
from pplci.model.assumptions import Assumptions
from pplci.model.families import NORMAL
from pplci.model.level_families import LevelFamily
from pplci.model.mechanisms import get_weight_name
from pplci.model.node import MEAN, GroupTerm, Node, NodeParameters, Predictor
from pplci.simulation.interventions import Arm, Do, Soft, build_regime, convert_arms, draw_intervention_values
from pplci.simulation.recording import Recording
from pplci.simulation.true_parameters import (
    bind_to_attributes,
    read_correlations,
    read_intercept,
    read_named_parameters,
    read_scale,
    read_weights,
)

if TYPE_CHECKING:
    pass

MAX_VALUE_COUNT = 500_000_000
"""The limit on replicates times variables times observations, which take 4 GB."""

type ReplicateIndex = Ints | slice

_ALL_REPLICATES = slice(None)
_CORRELATION_TOLERANCE = 1e-10
"""An estimated correlation may be 1, where the matrix is singular up to rounding."""
_COVARIATES_NOTE = (
    "The model was fitted with covariates. Simulated rows have them at their means, so they vary less than the fitted "
    "rows did, and a nonlinear effect is that of such a row."
)


@dataclass(frozen=True)
class System:
    """One structural causal model or a batch. Each array's first axis is the replicate, of length 1 if all agree."""

    variables: tuple[str, ...]
    nodes: tuple[Node, ...]
    weights: Floats
    """`(replicate, from, to)`."""
    intercepts: Floats
    """`(replicate, variable)`."""
    scales: Floats
    """`(replicate, variable)`, of the error terms."""
    named_parameters: tuple[dict[str, Floats], ...]
    """By variable, the values of its `Node.named_parameters` and of its group terms, each `(replicate,)`."""
    order: Ints
    """`(replicate, step)`: the variables in causal order."""
    notes: tuple[str, ...] = ()
    """Attached to each simulated dataset."""
    latent: tuple[str, ...] = ()
    """These variables are simulated, but left out of the dataset."""
    correlations: Floats | None = None
    """`(replicate, variable, variable)`, of the error terms, if the graph has bidirected edges between normal nodes."""
    recording: Recording = Recording()  # noqa: RUF009 (a tuple)

    @classmethod
    def from_graph(cls, source: GraphLike) -> System:
        """Read the parameters from the attributes of a graph, or of a `Model`'s or a `Fit`'s graph."""
        model = extract_assumptions(source)
        if model.graph is None:
            raise ModelError("To simulate, a model needs a graph with a weight on each edge.")
        graph, model = model.graph, bind_to_attributes(model)
        for first, second in model.undirected:
            raise ModelError(f"{first} -- {second} is an edge without a direction, and to simulate it needs one.")
        variables = tuple(graph)
        nodes = tuple(model.get_node(name, graph.pred[name]) for name in variables)
        weights = read_weights(graph, nodes)
        intercepts, scales, named_parameters = [], [], []
        for node in nodes:
            attributes = graph.nodes[node.name]
            parameters = read_named_parameters(node, graph)
            intercepts.append(read_intercept(node, attributes))
            scales.append(read_scale(node, attributes, parameters))
            named_parameters.append({name: np.array([value]) for name, value in parameters.items()})
        return cls(
            variables=variables,
            nodes=nodes,
            weights=weights[None],
            intercepts=np.array([intercepts]),
            scales=np.array([scales]),
            named_parameters=tuple(named_parameters),
            order=sort_topologically(build_adjacency_matrix(variables, graph.edges))[None],
            notes=(_COVARIATES_NOTE,) if any("covariates" in graph.nodes[name] for name in variables) else (),
            latent=model.latent,
            correlations=read_correlations(graph, nodes, scales),
            recording=Recording.from_model(model),
        )

    def select(self, replicates: ReplicateIndex) -> System:
        """Return a subset of the replicates."""
        return replace(
            self,
            weights=_select_replicates(self.weights, replicates),
            intercepts=_select_replicates(self.intercepts, replicates),
            scales=_select_replicates(self.scales, replicates),
            named_parameters=tuple(
                {name: _select_replicates(value, replicates) for name, value in named.items()}
                for named in self.named_parameters
            ),
            order=_select_replicates(self.order, replicates),
            correlations=None if self.correlations is None else _select_replicates(self.correlations, replicates),
        )

    def get_node_parameters(self) -> dict[str, NodeParameters]:
        """Return each variable's parameters, `(replicate,)`, under the names that its mechanism and family use."""
        parameters = {}
        for variable, node in enumerate(self.nodes):
            named = self.named_parameters[variable]
            weights = dict(zip(self.variables, self.weights[:, :, variable].T, strict=True))
            linear = {get_weight_name(parent): weights[parent] for parent in node.parents}
            linear["intercept"] = self.intercepts[:, variable]
            parameters[node.name] = NodeParameters(linear | named, self.scales[:, variable], named)
        return parameters

    def get_shape_parameters(self, variable: int, replicates: ReplicateIndex = _ALL_REPLICATES) -> dict[str, Floats]:
        """Return the shape parameters of the variable's family, each `(replicate, 1)`."""
        return {name: self._get_parameter(variable, name, replicates) for name in self.nodes[variable].shape_parameters}

    def get_correlated_errors(self) -> tuple[Ints, Floats]:
        """Return the variables with correlated errors, and those correlations, `(replicate, variable, variable)`."""
        if self.correlations is None:
            return np.empty(0, int), np.empty((1, 0, 0))
        correlated = np.flatnonzero(self.correlations.any(axis=0).sum(axis=0) > 1)
        return correlated, self.correlations[:, correlated[:, None], correlated]

    def compute_predictor(self, variable: int, values: Floats, replicates: ReplicateIndex = _ALL_REPLICATES) -> Floats:
        """Return the variable's predictor, `(replicate, observation)`, from `(replicate, variable, observation)`."""
        node = self.nodes[variable]
        if node.has_linear_predictor:
            weighted_sum = (self.weights[replicates, None, :, variable] @ values)[:, 0]
            return self.intercepts[replicates, variable, None] + weighted_sum
        return self._evaluate_predictor(variable, node.predictors[0], values, replicates)

    def _evaluate_predictor(
        self, variable: int, predictor: Predictor, values: Floats, replicates: ReplicateIndex
    ) -> Floats:
        """Return `(replicate, observation)`. Only a mechanism that is not a regression needs PyTensor."""
        parents = self._get_parents(variable, values)
        parameters = {name: self._get_parameter(variable, name, replicates) for name in predictor.parameters}
        if predictor.is_regression:
            with np.errstate(all="ignore"):
                return np.broadcast_to(predictor.build(parents, parameters), values[:, 0].shape)
        from pplci.compiler.derivatives import compile_predictor

        # The template determines the shape if the node has no parents.
        template, *arguments = np.broadcast_arrays(values[:, 0], *parents.values(), *parameters.values())
        compiled = compile_predictor(Node(self.variables[variable], predictor.parents, predictor.mechanism, NORMAL))
        result = compiled.evaluate_pointwise(*(argument.ravel() for argument in arguments))
        return np.broadcast_to(result, template.size).reshape(template.shape)

    def build_group_factor(
        self, variable: int, term: GroupTerm, replicates: ReplicateIndex = _ALL_REPLICATES
    ) -> Floats:
        """Return the Cholesky factor of the covariance of the term's effects, `(replicate, effect, effect)`."""
        sds = np.stack([self._get_parameter(variable, name, replicates) for name in term.sd_names], axis=1)
        identity = np.eye(len(term.sd_names))
        correlations = np.tile(identity, (len(sds), 1, 1))
        for (first, second), name in term.correlation_names.items():
            correlations[:, second, first] = self._get_parameter(variable, name, replicates)[:, 0]
        if (sds < 0).any() or (np.linalg.eigvalsh(correlations) < -_CORRELATION_TOLERANCE).any():
            raise ModelError(f"The values for {term} in {self.variables[variable]} do not form a covariance matrix.")
        return sds * np.linalg.cholesky(correlations + 2 * _CORRELATION_TOLERANCE * identity)

    def _get_parents(self, variable: int, values: Floats) -> dict[str, Floats]:
        return {parent: values[:, self.variables.index(parent)] for parent in self.nodes[variable].parents}

    def _compute_predictors(
        self,
        variable: int,
        values: Floats,
        replicates: ReplicateIndex,
        groups: Mapping[str, Ints],
        rng: np.random.Generator,
    ) -> dict[str, Floats]:
        """Return each predictor by its target, `(replicate, observation)`, with newly drawn group effects."""
        node = self.nodes[variable]
        predictors = {MEAN: np.array(self.compute_predictor(variable, values, replicates))}
        for predictor in node.predictors[1:]:
            predictors[predictor.target] = np.array(self._evaluate_predictor(variable, predictor, values, replicates))
        for term in node.group_terms:
            codes = groups.get(term.group, np.arange(values.shape[-1]))
            factor = self.build_group_factor(variable, term, replicates)
            effects = factor @ rng.standard_normal((len(values), len(term.effect_names), codes.max() + 1))
            columns = term.build_columns(self._get_parents(variable, values))
            for effect, column in zip(effects.swapaxes(0, 1), columns, strict=True):
                predictors[term.target] += effect[:, codes] * column
        return predictors

    def draw(self, arms: Sequence[Arm], replicate_count: int, rng: np.random.Generator) -> Dataset:
        """Simulate the observations of each arm in turn, as a dataset without the latent variables."""
        arms = [arm for arm in arms if arm.rows]
        _require_value_count(replicate_count * len(self.variables) * (row_count := sum(arm.rows for arm in arms)))
        columns = self.recording.draw_group_columns(self.nodes, row_count, rng)
        groups = {
            term.group: np.unique([columns[name].codes for name in term.columns], axis=1, return_inverse=True)[1]
            for node in self.nodes
            for term in node.group_terms
        }
        values = self.draw_values(arms, replicate_count, rng, groups=groups)
        regime_by_arm = [build_regime(arm, index, self.variables) for index, arm in enumerate(arms)]
        regimes = tuple(dict.fromkeys(regime_by_arm))
        codes = np.repeat([regimes.index(regime) for regime in regime_by_arm], [arm.rows for arm in arms])
        columns |= self.recording.record_values(self.nodes, values, rng)
        is_measured = [name not in self.latent for name in self.variables]
        block = Block(values.compress(is_measured, axis=1) if self.latent else values, codes.astype(np.uint16))
        names = tuple(compress(self.variables, is_measured))
        context = Context(auxiliary=columns, is_hard_declared=True)
        data = Dataset.from_parts(names, regimes, [block], notes=self.notes, context=context)
        return self.recording.attach_labels(data)

    def draw_values(
        self,
        arms: Sequence[Arm],
        replicate_count: int,
        rng: np.random.Generator,
        intervention_values: Floats | None = None,
        offsets: Floats | None = None,
        groups: Mapping[str, Ints] | None = None,
    ) -> Floats:
        """Simulate all variables, `(replicate, variable, observation)`, by ancestral sampling.

        `intervention_values`, `(variable, observation)`, replaces the values that `Do` would draw. `offsets`,
        `(replicate, variable, observation)`, holds the covariates' contributions to the predictors. `groups` holds
        the codes of each `GroupTerm.group`, `(observation,)`. By default each observation is its own group.
        """
        self._require_measured_targets(arms)
        boundaries = [0, *accumulate(arm.rows for arm in arms)]
        observation_count = boundaries[-1]
        _require_value_count(replicate_count * len(self.variables) * observation_count)
        arm_slices = [(arm, slice(*endpoints)) for arm, endpoints in zip(arms, pairwise(boundaries), strict=True)]
        correlated, correlations = self.get_correlated_errors()
        error_shape = (replicate_count, len(correlated), observation_count)
        errors = np.linalg.cholesky(correlations) @ rng.standard_normal(error_shape)
        errors_by_variable = dict(zip(correlated.tolist(), errors.swapaxes(0, 1), strict=True))
        values = np.zeros((replicate_count, len(self.variables), observation_count))

        def draw_variable(variable: int, replicates: ReplicateIndex) -> Floats:
            """Return `(replicate, observation)`. The variable's parents must already be in `values`."""
            node = self.nodes[variable]
            targeting_arms = [(arm, span) for arm, span in arm_slices if node.name in arm.targets]
            predictors = self._compute_predictors(variable, values[replicates], replicates, groups or {}, rng)
            predictor = predictors[MEAN]
            if offsets is not None:
                predictor += offsets[replicates, variable]
            scale_factor = np.ones(observation_count)
            for arm, span in targeting_arms:
                if isinstance(arm, Soft):
                    predictor[:, span] = predictor[:, span] * arm.gain + arm.shift
                    scale_factor[span] = arm.noise
                else:
                    # Until they are overwritten below, these observations need a predictor that any family accepts.
                    predictor[:, span] = 0.0
            _, scale, shape = node.combine_predictors(
                predictors,
                self._get_parents(variable, values[replicates]) if node.family.parent_arguments else {},
                self.scales[replicates, variable, None],
                self.get_shape_parameters(variable, replicates),
            )
            scale = scale * scale_factor
            if variable in errors_by_variable:
                column = predictor + scale * errors_by_variable[variable][replicates]
            else:
                column = np.asarray(node.family.draw(rng, predictor, scale, shape), float)
            for arm, span in targeting_arms:
                if isinstance(arm, Do):
                    column[:, span] = draw_intervention_values(arm, node.name, column[:, span].shape, rng)
                    if isinstance(node.family, LevelFamily):
                        column[:, span] = _select_levels(node.name, node.family, column[:, span], rng)
                    if intervention_values is not None:
                        column[:, span] = intervention_values[variable, span]
            return column

        # Replicates may differ in their causal order, so one step may draw several variables.
        for variable_by_replicate in self.order.T:
            for variable in np.unique(variable_by_replicate):
                is_next = variable_by_replicate == variable
                replicates = _ALL_REPLICATES if is_next.all() else np.flatnonzero(is_next)
                values[replicates, variable] = draw_variable(variable, replicates)
        if not np.isfinite(values).all():
            raise ModelError("The simulation gave values that are not finite. Check each formula's domain.")
        return values

    def _get_parameter(self, variable: int, name: str, replicates: ReplicateIndex) -> Floats:
        """Return `(replicate, 1)`, which broadcasts over observations."""
        return _select_replicates(self.named_parameters[variable][name], replicates)[:, None]

    def _require_measured_targets(self, arms: Sequence[Arm]) -> None:
        for name in (name for arm in arms for name in arm.targets):
            if name in self.latent:
                raise ModelError(f"{name!r} is latent, so it cannot be intervened on.")
            if name not in self.variables:
                raise ModelError(f"There is no variable {name!r} to intervene on. {suggest_name(name, self.variables)}")


def _require_value_count(count: int) -> None:
    if not 0 < count <= MAX_VALUE_COUNT:
        raise BudgetError(f"A simulation needs at least one row, and at most {MAX_VALUE_COUNT:,} values.")


def _select_levels(name: str, family: LevelFamily, values: Floats, rng: np.random.Generator) -> Floats:
    """An intervention whose `values` vary continuously assigns the levels uniformly at random."""
    if family.contains(values).all():
        return values
    if values.size > 1 and np.ptp(values) == 0:
        raise ModelError(
            f"An intervention on {name!r} must set one of the codes {family.values}, not {values.flat[0]:g}."
        )
    return rng.choice(family.values, values.shape)


def _select_replicates[Batch: np.ndarray](batch: Batch, replicates: ReplicateIndex) -> Batch:
    return batch if len(batch) == 1 else batch[replicates]  # type: ignore[return-value]


def extract_assumptions(source: GraphLike | None) -> Assumptions:
    """Return the assumptions of a `Model`, a `Fit` or a graph, on the graph that holds any parameter values."""
    if isinstance(source, Assumptions):
        return source
    if source is None:
        return Assumptions()
    # The estimates of a `Fit` are in its own graph, not in its model's.
    fitted_model = getattr(source, "model", None)
    if isinstance(fitted_model, Assumptions):
        return fitted_model.replace_graph(source)
    return Assumptions(as_frozen_networkx(source))


@check_keywords
def simulate(
    model: GraphLike, n: int = 1000, interventions: Arm | Sequence[Arm] = (), *, random_seed: int = 0
) -> Dataset:
    """Draw rows from a system with known parameters.

    Parameters
    ----------
    model
        A `Model`, a `Fit` or an `nx.DiGraph`. Its graph has the edge attribute `weight`, and may have the node
        attributes `intercept` (default 0), `variance` (default 1) and `values`, which holds the parameters of a
        mechanism or of the family by name. An ordinal or categorical node needs `levels`, or an ordinal one
        `values["cutpoints"]`. A node with group terms may have `groups`, such as `{"site": 30}`, and one that is
        censored by a column `censored_fraction`.
        Covariates of a fit are held at their means, and the rows' notes say so.
        Latent nodes are drawn and then left out. A bidirected edge needs the `covariance` of its two errors.
    n
        The number of observational rows.
    interventions
        A `Do` or a `Soft`, or a list of them. Each adds its own rows.
    random_seed
        The same seed gives the same rows.

    Returns
    -------
    Dataset
        The observational rows, then those of each intervention.

    Raises
    ------
    ModelError
        If the graph or a parameter is missing, or a target is not a variable.
    BudgetError
        If there would be no rows, or more than 500 million values.

    Examples
    --------
    >>> data = pplci.simulate(pplci.Model.load("M3.1"), 200, [pplci.Do("X1", 50), pplci.Do("X2", 50, mean=3)])
    >>> data.variables, len(data)
    (('X1', 'X2', 'X3'), 300)
    """
    require_count("n", n, 0)
    require_seed(random_seed)
    arms = convert_arms(interventions, "interventions")
    return System.from_graph(model).draw([Do((), n), *arms], 1, np.random.default_rng(random_seed))
