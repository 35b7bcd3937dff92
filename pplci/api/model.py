"""`Model`: the public declaration of a system's assumptions."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Self, Unpack

import numpy as np

from pplci.dataset.dataset import Dataset, ensure_dataset
from pplci.errors import ModelError, check_keywords, format_names
from pplci.files import FilePath
from pplci.io.graphs.conversion import EdgesLike, GraphLike, as_edges, as_frozen_networkx, as_graph
from pplci.model.assumptions import Assumptions
from pplci.model.equations import as_equation
from pplci.model.loading import load_model
from pplci.model.options import (
    Confounding,
    GraphConstraints,
    MechanismsLike,
    ModelOptions,
    NoiseLike,
    TiersLike,
    Variances,
    apply_formulas,
    convert_measurement_error,
    convert_mechanisms,
    convert_noise,
    convert_tiers,
    expand_wildcards,
)
from pplci.model.parameters import Priors
from pplci.model.terms import Terms
from pplci.problem.problem import Problem
from pplci.problem.requirements import ProblemFeature, Requirements, Restriction

if TYPE_CHECKING:
    import pymc as pm

# An alias is evaluated lazily, so `inspect.signature` works without importing PyMC.
type PymcModel = pm.Model

TO_PYMC_REQUIREMENTS = Requirements(
    "to_pymc",
    (
        Restriction(
            ProblemFeature.UNKNOWN_ORDER, "it compiles one DAG, so give the model a graph or pass a causal order"
        ),
    ),
)


class Model(Assumptions):
    """What is assumed about the system. With no arguments: linear, Gaussian, and any DAG.

    A model cannot be changed. Each argument is kept, in one standard form, as the attribute of the same name.

    Parameters
    ----------
    graph
        A known graph: an `nx.DiGraph`, an edge list, or text such as "a -> b -> c; a -> c". It may have latent nodes
        ("u [latent]") and unmeasured confounders ("a <-> b"), or else edges of unknown direction ("a -- b").
        Formulas such as "y ~ x * w + bs(z, df=4) + (1 | site)" declare edges together with a variable's terms.
        Text may be in any graph format that `load` reads, and a DataFrame or an array may hold an adjacency matrix.
    confounding
        The assumption on unmeasured confounding. None: trust a declared graph; else use the cause's experiment where it
        has one; else assume that there is none. "none": there is none, so all rows may be pooled. "any": there may be
        any, so only experiments, and instruments that a graph declares, count. A number such as 0.05: a confounder's
        partial R-squared with the cause and with the outcome, after adjustment, is at most that.
    variances
        "unequal"; "equal" for one error variance; "partial" if the cause and the outcome share one.
    intercept
        False if every error and variable has mean zero without interventions.
    tiers
        Lists of variables, earliest first. Nothing in a later tier affects an earlier one, even indirectly.
        Here and in `required` and `forbidden`, "X*" matches every variable whose name starts with X.
    required, forbidden
        Directed edges that the graph has, or lacks, as (cause, effect) pairs or as text such as "a -> b".
    noise
        A family's name such as "gamma", a PyMC distribution or a `Family`; or a mapping from variables to those, where
        the rest are normal. "any" is independent noise of unspecified distribution, which can identify the order.
    mechanisms
        On a known graph, a mapping from variables to formulas or `Mechanism` objects. The rest are linear.
    measurement_error
        By variable that is measured with normal error: its known standard error, or the column that holds it.
    priors
        For `posterior`.

    Raises
    ------
    ModelError
        If the arguments contradict each other, or the graph has a cycle, or stands for no DAG.

    Examples
    --------
    A known graph:

    >>> model = pplci.Model("age -> dose -> response; age -> response")
    >>> list(model.graph.predecessors("response"))
    ['dose', 'age']

    One with unmeasured confounders:

    >>> model = pplci.Model("genes [latent]; smoking <- genes -> cancer; smoking -> tar -> cancer; tar <-> cough")
    >>> model.latent, model.bidirected
    (('genes',), (('tar', 'cough'),))

    An unknown graph, with some knowledge of it:

    >>> model = pplci.Model(tiers=[["age"], ["dose", "response"]], forbidden=["response -> dose"])
    >>> model.forbidden
    (('response', 'dose'),)
    """

    @check_keywords
    def __init__(
        self,
        graph: GraphLike | None = None,
        *,
        confounding: Confounding | None = None,
        variances: Variances = "unequal",
        intercept: bool = True,
        tiers: TiersLike | None = None,
        required: EdgesLike | None = None,
        forbidden: EdgesLike | None = None,
        noise: NoiseLike = "normal",
        mechanisms: MechanismsLike | None = None,
        measurement_error: Mapping[str, str | float] | None = None,
        priors: Priors = Priors(),  # noqa: B008 (it is frozen)
    ) -> None:
        families, functions = convert_noise(noise), convert_mechanisms(mechanisms)
        frozen_graph, errors = None, convert_measurement_error(measurement_error)
        if graph is not None:
            declared, functions, errors = apply_formulas(as_graph(graph), families, functions, errors)
            frozen_graph = as_frozen_networkx(declared)
        constraints = GraphConstraints(
            tiers=convert_tiers(tiers),
            required=as_edges(required, "required"),
            forbidden=as_edges(forbidden, "forbidden"),
        )
        super().__init__(
            frozen_graph,
            **(constraints if frozen_graph is None else expand_wildcards(constraints, list(frozen_graph))),
            confounding=confounding,
            variances=variances,
            intercept=intercept,
            noise=families,
            mechanisms=functions,
            measurement_error=errors,
            priors=priors,
        )

    @classmethod
    @check_keywords
    def load(cls, path: FilePath, causes_in: Literal["rows", "columns"] | None = None) -> Self:
        """Read a model file, another tool's graph or knowledge file, or a bundled model.

        Parameters
        ----------
        path
            A TOML model file; a graph as dagitty, DOT, GraphML, GML, Tetrad, a bnlearn model string, an edge list or
            an adjacency matrix; Tetrad's knowledge; or the name of a bundled model, as `pplci models` lists them.
        causes_in
            Where an adjacency matrix has its causes: `"rows"` (networkx, igraph, bnlearn) or `"columns"` (pcalg,
            LiNGAM). It is needed unless the matrix itself says so. Other files ignore it.

        Returns
        -------
        Model
            Any true parameters are attributes of its graph.

        Raises
        ------
        PplciError
            If there is no such file, or it does not hold a valid model.

        Examples
        --------
        >>> pplci.Model.load("examples/trial.toml").graph.edges["dose", "marker"]
        {'weight': 0.6}
        >>> list(pplci.Model.load("M2.1").graph.edges)
        [('X1', 'X2')]
        """
        return load_model(path, cls, causes_in)

    def replace(self, **changes: Unpack[ModelOptions]) -> Self:
        """A model that differs in some arguments.

        Parameters
        ----------
        **changes
            Any arguments of `Model`.

        Returns
        -------
        Model
            A new model, which is validated again.

        Raises
        ------
        ModelError
            As `Model` does.

        Examples
        --------
        >>> model = pplci.Model(tiers=[["age"], ["dose"]]).replace(variances="equal")
        >>> model.variances, model.tiers
        ('equal', (('age',), ('dose',)))
        """
        if isinstance(changes.get("graph"), str) and "mechanisms" not in changes:
            # Formulas are part of the graph's text.
            declared = {name: as_equation(mechanism).mechanism for name, mechanism in self.mechanisms.items()}
            changes["mechanisms"] = {name: each for name, each in declared.items() if not isinstance(each, Terms)}
        # The constructor converts the changes, and suggests a correction for a misspelled keyword.
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    @check_keywords
    def to_pymc(
        self, data: Dataset, order: Sequence[str] | None = None, *, sufficient: bool = False, generative: bool = False
    ) -> PymcModel:
        """Compile to a plain PyMC model.

        Parameters
        ----------
        data
            The rows to condition on. A row that sets a variable has no term for it.
        order
            Without a graph: the variables from first to last. Each may depend on all before it that the model allows.
        sufficient
            Whether linear Gaussian variables enter through their sufficient statistics. The density is the same and
            is faster to evaluate, but has no term for each row. Their covariates and intercepts are integrated out.
        generative
            Whether every node is a free variable over all rows, drawn from its mechanism without interventions. The
            parameters are the same, so `pm.do` and `pm.sample_posterior_predictive` take a posterior's `idata`.

        Returns
        -------
        pm.Model
            With the model's priors.

        Raises
        ------
        PplciError
            If the model leaves the order open and none is given, `order` contradicts the model, or the model
            does not suit the data.

        Examples
        --------
        >>> model = pplci.Model.load("M2.1")
        >>> compiled = model.to_pymc(pplci.simulate(model, 50))
        >>> "weight" in compiled.named_vars
        True
        """
        from pplci.compiler.layout import Layout
        from pplci.compiler.pymc_model import CompiledModel, Purpose
        from pplci.compiler.requirements import check_compilation_requirements

        data = ensure_dataset(data)
        model = self if order is None else self._complete_graph_for_order(order, data)
        problem = Problem.bind(data, model).with_imputed_nodes().with_varying_intercepts()
        check_compilation_requirements(problem, "to_pymc", ModelError)
        TO_PYMC_REQUIREMENTS.check(problem.features, ModelError)
        if sufficient and generative:
            raise ModelError("A generative model has no likelihood, so it cannot go with sufficient=True.")
        purpose = Purpose.GENERATIVE if generative else Purpose.CONDITIONED
        return CompiledModel(Layout(problem, sufficient=sufficient), purpose).model

    def _complete_graph_for_order(self, order: Sequence[str], data: Dataset) -> Self:
        """Return the model whose graph has every permitted edge that agrees with the causal `order`."""
        problem = Problem.bind(data, self)
        if self.has_latent_variables or self.undirected:
            raise ModelError("order is for a model without a graph. Direct the graph's own edges instead.")
        variables = problem.data.variables
        indices = np.array([problem.data.index(name) for name in order], int)
        if sorted(indices) != list(range(len(variables))):
            raise ModelError(f"order must list each of {format_names(variables)} once.")
        rank = indices.argsort()
        contradicted = np.argwhere(problem.knowledge.precedes & (rank[:, None] > rank))
        if len(contradicted):
            earlier, later = contradicted[0]
            raise ModelError(f"The model puts {variables[earlier]!r} before {variables[later]!r}; order does not.")
        return self.replace_edges(variables, problem.knowledge.build_maximal_dags(indices))


def as_model(model: Assumptions | GraphLike | None) -> Model:
    """Return `model` as a `Model`. None is the default model, and a graph is a model with that known graph."""
    return model if isinstance(model, Model) else Model(model)
