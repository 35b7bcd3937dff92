"""One setting of a study: the data-generating process, and the model that the methods are given."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import networkx as nx
import numpy as np

from pplci.api.complete_cases import pose_adapted
from pplci.api.model import Model
from pplci.arrays import Floats
from pplci.dataset.dataset import Dataset
from pplci.errors import ModelError
from pplci.methods.method import Method
from pplci.problem.estimand_checks import complete_estimand
from pplci.problem.question import Question
from pplci.simulation.interventions import Arm, Do, Soft
from pplci.simulation.system import System
from pplci.simulation.true_effects import compute_true_effects
from pplci.study.designs import allocate_rows
from pplci.study.scores import compute_batch_size
from pplci.study.study_file import Assume, SettingFields

# Settings that differ only in these fields get the same data.
_ANALYSIS_FIELDS = ("label", "assume", "methods", "pairs", "contrast", "check", "replications")
_DEFAULT_EDGE_PROBABILITY = 0.5
# 96 bits: no two tasks will share a key.
_DIGEST_LENGTH = 24


def compute_digest(*parts: object) -> str:
    """A hexadecimal digest of `parts`, equal in every process. Seeds and task keys derive from it."""
    text = json.dumps(parts, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


class Batch(NamedTuple):
    question: Question
    pose_for_method: Callable[[Method], Question]
    """The question as `effect` would pose it for a method. Some drop the declared families and terms."""
    true_effects: Floats
    """`(replicate, pair)`."""


class Setting:
    """A validated setting. A relative model path is resolved in `directory` first."""

    def __init__(self, fields: SettingFields, directory: Path) -> None:
        self.fields = fields
        truth = _load_true_model(fields, directory)
        self._system = _build_true_system(truth, fields.sd)
        measured = _list_measured_variables(self._system, fields.hidden)
        if len(measured) < 2:
            raise ModelError("A setting needs two variables that are not hidden.")
        self.pairs = fields.pairs or [(measured[0], measured[-1])]
        self.arms = allocate_rows(fields.n, fields.observational, _build_interventions(fields, measured))
        self.model = _build_assumed_model(fields.assume, truth, measured)
        self.batch_size = compute_batch_size(
            len(self._system.variables), fields.n, self.model if truth.has_plain_nodes else truth
        )
        self.data_key = _compute_data_key(fields, self._system)

    def draw(self, replicates: int, alpha: float, rng: np.random.Generator) -> Batch:
        """Simulate some replicates, and pose the setting's question of them."""
        systems = self._system if self.fields.model is not None else self._draw_random_systems(replicates, rng)
        data = self._drop_hidden_columns(systems.draw(self.arms, replicates, rng), rng)
        seed = int(rng.integers(2**32))
        pose = partial(Question.pose, alpha=alpha, random_seed=seed, contrast=self.fields.contrast)
        question = complete_estimand(pose(data, self.pairs, self.model))

        def pose_for_method(method: Method) -> Question:
            adapted = pose_adapted(pose, data, self.pairs, self.model, method)
            return (
                question
                if adapted is None
                else replace(adapted, estimand=adapted.estimand if adapted.contrast else question.estimand)
            )

        effects = [compute_true_effects(systems, cause, outcome, question.estimand) for cause, outcome in self.pairs]
        return Batch(question, pose_for_method, np.column_stack(effects))

    def _draw_random_systems(self, replicates: int, rng: np.random.Generator) -> System:
        """A graph for each replicate, with edges from earlier variables to later ones, and weights of either sign."""
        size = len(self._system.variables)
        shape = (replicates, size, size)
        probability = (
            _DEFAULT_EDGE_PROBABILITY if self.fields.edge_probability is None else self.fields.edge_probability
        )
        present = np.triu(rng.random(shape) < probability, 1)
        magnitudes = rng.uniform(*self.fields.weight_range, shape)
        signs = rng.choice([-1, 1], shape)
        return replace(self._system, weights=np.where(present, magnitudes * signs, 0.0))

    def _drop_hidden_columns(self, data: Dataset, rng: np.random.Generator) -> Dataset:
        """Without the hidden columns. The rest are shuffled, so that no method gains by breaking ties in order."""
        shuffled = rng.permutation(len(data.variables))
        columns = [column for column in shuffled if data.variables[column] not in self.fields.hidden]
        block = data.rows._replace(values=np.ascontiguousarray(data.rows.values[:, columns]))
        names = tuple(data.variables[column] for column in columns)
        return Dataset.from_parts(names, data.regimes, [block], context=data.context)


def _load_true_model(fields: SettingFields, directory: Path) -> Model:
    """For random graphs it has no edges, as each replicate draws its own."""
    if fields.model is not None and fields.size is None:
        relative_path = directory / fields.model
        model = Model.load(relative_path if relative_path.is_file() else fields.model, causes_in="rows")
    elif fields.size is not None and fields.model is None:
        if fields.assume.graph or fields.weight is not None:
            raise ModelError("assume.graph and weight need a model. Random graphs take weight_range.")
        if fields.weight_range[0] > fields.weight_range[1]:
            raise ModelError("weight_range must give the lowest weight first.")
        model = Model(nx.empty_graph([f"X{number}" for number in range(1, fields.size + 1)], nx.DiGraph))
    else:
        raise ModelError("A setting needs either a model, or the size of a random graph.")
    if fields.weight is not None and model.graph is not None:
        graph = nx.DiGraph(model.graph)
        nx.set_edge_attributes(graph, fields.weight, "weight")
        model = model.replace(graph=graph)
    if fields.noise is not None:
        model = model.replace(noise=fields.noise)
    if fields.model is None and not model.linear:
        raise ModelError("Families that are not additive need a model. Random graphs take continuous noise.")
    return model


def _build_true_system(truth: Model, sd: list[float] | None) -> System:
    system = System.from_graph(truth)
    if not sd:
        return system
    size = len(system.variables)
    if len(sd) not in (1, size):
        raise ModelError(f"sd has {len(sd)} values for {size} variables.")
    return replace(system, scales=np.resize(sd, (1, size)))


def _list_measured_variables(system: System, hidden: list[str]) -> list[str]:
    for name in hidden:
        if name not in system.variables:
            raise ModelError(f"hidden names {name!r}, which is not a variable.")
    ordered = [system.variables[node] for node in system.order[0]]
    return [name for name in ordered if name not in (*hidden, *system.latent)]


def _build_interventions(fields: SettingFields, measured: list[str]) -> list[Arm]:
    """One for each group of targets, with no observations yet."""
    groups = [group.split(";") for group in (measured if fields.targets == "all" else fields.targets)]
    if any(name in fields.hidden for group in groups for name in group):
        raise ModelError("A hidden variable cannot be a target.")
    if fields.soft:
        return [Soft(group, 0, shift=fields.do_mean, noise=fields.do_sd) for group in groups]
    return [Do(group, 0, mean=fields.do_mean, sd=fields.do_sd) for group in groups]


def _build_assumed_model(assume: Assume, truth: Model, measured: list[str]) -> Model:
    assert truth.graph is not None
    tiers = assume.tiers
    if isinstance(tiers, int):
        tiers = [tier.tolist() for tier in np.array_split(np.array(measured), tiers)]
    return Model(
        truth.graph.subgraph([*measured, *truth.latent]) if assume.graph else None,
        confounding=assume.confounding,
        variances=assume.variances,
        intercept=assume.intercept,
        tiers=tiers,
        required=assume.required,
        forbidden=assume.forbidden,
        noise="any" if assume.noise == "any" else truth.noise if assume.noise else "normal",
        mechanisms=truth.mechanisms if assume.noise is True else None,
        measurement_error=truth.measurement_error if assume.noise is True else None,
    )


def _compute_data_key(fields: SettingFields, system: System) -> str:
    """A digest of the data-generating process, so that editing a model file invalidates a checkpoint."""
    data_fields = {name: value for name, value in vars(fields).items() if name not in _ANALYSIS_FIELDS}
    parameters = [array.tolist() for array in (system.weights, system.intercepts, system.scales)]
    values = [{name: value.tolist() for name, value in named.items()} for named in system.named_parameters]
    if system.latent or system.correlations is not None:
        parameters += [system.latent, *(part.tolist() for part in system.get_correlated_errors())]
    # The fields that few nodes have are omitted if empty, so that the other nodes' seeds do not depend on them.
    nodes = [node if node.parameter_mechanisms or node.group_terms else node[:4] for node in system.nodes]
    return compute_digest(data_fields, parameters, nodes, values)
