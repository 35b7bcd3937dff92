"""The posterior of one effect."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from pplci.answers.assumptions import SolvedPair, list_design_assumptions, list_model_assumptions
from pplci.answers.diagnostics import PairDiagnostics
from pplci.arrays import Floats, Mask
from pplci.bayes.checks import check_pointwise_size
from pplci.bayes.inference_data import add_log_likelihood, build_groups, build_tree
from pplci.bayes.sampling import PosteriorSample
from pplci.bayes.summaries import compute_credible_set, estimate_density, write_netcdf
from pplci.compiler.unobserved import describe_modeled_values
from pplci.diagnostics.model_check import ModelCheck
from pplci.errors import NotApplicableError, format_names
from pplci.files import FilePath
from pplci.graph.matrices import compute_transitive_closure
from pplci.model.estimand import ContrastLike, JointContrastLike
from pplci.problem.interventions import Names
from pplci.problem.question import Question
from pplci.report import Axes, Canvas
from pplci.report.blocks import (
    Description,
    Entries,
    Entry,
    Heading,
    Headline,
    Paragraph,
    Plot,
    SetRow,
    Table,
    Title,
    WarningBlock,
)
from pplci.results import estimand_messages, messages
from pplci.results.base import PlottableResult
from pplci.results.confidence_set import ConfidenceSet
from pplci.value_set import ValueSet

if TYPE_CHECKING:
    from pplci.compiler.pymc_model import CompiledModel

# The usual convergence thresholds for four chains.
MAX_R_HAT = 1.01
MIN_ESS = 400
MAX_PARETO_K = 0.7
_FAMILY_FORM_NOTE = (
    "The form of the declared families helps to direct the edges, even where no experiment does. If a family or a link "
    "is wrong, so may be the directions. The default method's set does not rest on that."
)
_MIN_DRAWS_FOR_DENSITY = 21
_MIN_AGREEMENT = 0.5
"""With less of its mass in the default's set, a posterior conflicts with it. Under the posterior's own model that has
a probability of at most about alpha, as in a Hausman test."""
# The predictive check visits every observation and regime. Beyond these counts, a report omits it.
_MAX_PREDICTED_OBSERVATIONS, _MAX_PREDICTED_REGIMES = 1_000_000, 300
_MAX_REPORTED_PARAMETERS = 25
_SUMMARIZED_DIMENSIONS = {"chain", "draw", "edge", "node", "scaled_node", "link", "covariate"}
_SUMMARY_HEADERS = {"mean": "mean", "sd": "SD", "ess_bulk": "bulk ESS", "ess_tail": "tail ESS", "r_hat": "R-hat"}


class PosteriorCallbacks(NamedTuple):
    """What a `Posterior` computes on first use. Each is picklable, and takes the posterior's question."""

    check_model: Callable[[Question], ModelCheck]
    solve_default: Callable[[Question], ConfidenceSet | str]
    """The default method's set, or why there is none."""
    check_identification: Callable[[Question], str | None]
    """Why the prior determines the posterior, or None."""
    check_predictions: Callable[[Question, PosteriorSample], pd.DataFrame]
    compute_ancestor_probabilities: Callable[[Question], Floats]
    """`(from, to)`, averaged exactly over all graphs."""
    answer_query: Callable[[Question, PosteriorSample, Names, str, dict[str, Any]], Posterior]
    """The posterior of another cause, outcome and options, from the same sample."""


class Posterior(PlottableResult):
    """The posterior of one effect: a mass at zero, and a continuous part. `posterior` returns one.

    `plot` draws the credible set, under the density of the effect given that there is one.

    Attributes
    ----------
    draws
        `(chain, draw)`: the effect, on the scale that was asked for.
    continuous
        `(draw,)`: the effect in those draws in which a path leads from the cause to the outcome.
    probability_zero
        The probability that no such path exists.
    cause, outcome
        The names of the two variables.
    alpha
        The credible set leaves out this much probability.
    contrast
        The two values of the cause that are compared, if any.
    data
        The dataset that was used.
    question
        The `Question` that was answered.

    Examples
    --------
    >>> data = pplci.read("examples/trial.csv", intervention="do")
    >>> result = pplci.posterior(data, "dose", "response")
    >>> result.draws.shape
    (4, 1000)
    >>> 0.5 in result.credible_set, result.probability_zero < 0.001
    (True, True)
    """

    def __init__(
        self,
        question: Question,
        _sample: PosteriorSample,
        _effects: Floats,
        _callbacks: PosteriorCallbacks,
        _default: ConfidenceSet | None = None,
    ) -> None:
        """`_effects` is `(draw,)`: the effect in each of the sample's draws, on the scale of `Estimand.evaluate`."""
        self.question = question.only(0)
        self.data = question.data
        self.alpha = question.alpha
        self.contrast = question.contrast
        self.cause, self.outcome = question.names(0)
        self._sample, self._callbacks = _sample, _callbacks
        if _default is not None:
            self._default = _default

        # A known graph has one set of edges for all the draws.
        variable_count = question.problem.variable_count  # The sample may append imputed covariates.
        edges = _sample.draws.edges[:, :variable_count, :variable_count]
        has_path = np.broadcast_to(question.has_path(edges), _effects.shape)
        self._continuous_effects = _effects[has_path]
        self.draws: Floats = question.estimand.to_reported_scale(_effects).reshape(_sample.chain_count, -1)
        self.continuous: Floats = question.estimand.to_reported_scale(self._continuous_effects)
        graphs = None if question.estimand.is_compound else _sample.graph_posterior
        self._has_exact_zero = bool(graphs and graphs.ancestor_probabilities.size)
        if graphs and self._has_exact_zero:
            # The exact average has a row for each requested cause: here, one.
            self.probability_zero = float(1 - graphs.ancestor_probabilities[0, question.pairs[0, 1]])
        else:
            self.probability_zero = float(1 - has_path.mean())

    def effect(
        self,
        cause: Names,
        outcome: str,
        *,
        contrast: ContrastLike | JointContrastLike | None = None,
        scale: str = "difference",
        mediators: Names | None = None,
        path: str = "total",
    ) -> Posterior:
        """The posterior of another effect, from the same draws of the parameters. Nothing is sampled again.

        Parameters
        ----------
        cause, outcome, contrast, scale, mediators, path
            As for `posterior`. The names must be among `data.variables`.

        Returns
        -------
        Posterior
            Its `draws` correspond to this one's, so that functions of several effects can be taken draw by draw.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> total = pplci.posterior(data, "dose", "response", "dose -> marker -> response; dose -> response")
        >>> direct, indirect = (total.effect("dose", "response", path=path) for path in ("direct", "indirect"))
        >>> bool(abs(direct.draws + indirect.draws - total.draws).max() < 1e-9)
        True
        """
        options = {"contrast": contrast, "scale": scale, "mediators": mediators, "path": path}
        return self._callbacks.answer_query(self.question, self._sample, cause, outcome, options)

    @cached_property
    def credible_set(self) -> ValueSet:
        """A set of probability 1 - alpha. Like a confidence set, it may be disjoint and hold the zero apart.

        It has `intervals`, `structural_zero`, `hull` and `text`, and `value in credible_set` tests an effect. A
        ratio's set has the highest density on the log scale.
        """
        values = compute_credible_set(self._continuous_effects, self.probability_zero, self.alpha)
        return self.question.estimand.report_set(values)

    @property
    def edge_probabilities(self) -> pd.DataFrame:
        """The probability of an edge from each row's variable to each column's.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> float(pplci.posterior(data, "dose", "response").edge_probabilities.loc["dose", "marker"].round(2))
        1.0
        """
        if self._sample.graph_posterior:
            return self._label_matrix(self._sample.graph_posterior.edge_probabilities)
        return self._label_matrix(self._sample.problem.knowledge.allowed)

    @cached_property
    def ancestor_probabilities(self) -> pd.DataFrame:
        """The probability of a directed path from each row's variable to each column's.

        For a linear Gaussian model it is exact up to 13 variables. Otherwise it is counted from the draws.
        """
        if not self._has_exact_ancestors:
            return self._label_matrix(compute_transitive_closure(self._sample.draws.edges).mean(axis=0))
        return self._label_matrix(self._callbacks.compute_ancestor_probabilities(self.question))

    @property
    def computation(self) -> str:
        """How the draws were made, in words."""
        chains, draws = self.draws.shape
        if self._uses_nuts:
            return f"NUTS, {chains} chains of {draws:,} draws"
        if self.pareto_k is not None:
            return (
                f"{chains * draws:,} draws from Laplace approximations, resampled by Pareto-smoothed importance "
                f"weights (k = {self.pareto_k:.2f})"
            )
        return f"{chains * draws:,} independent draws from the exact posterior"

    @property
    def pareto_k(self) -> float | None:
        """The tail shape of the importance weights, which are reliable below 0.7. None if there are no such weights.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.posterior(data, "dose", "response").pareto_k is None
        True
        """
        return self._sample.regression_draws.pareto_k if self._sample.regression_draws else None

    @property
    def _has_exact_ancestors(self) -> bool:
        return bool(self._sample.graph_posterior and self._sample.graph_posterior.ancestor_probabilities.size)

    @property
    def graph_prior(self) -> str:
        """The prior over graphs, in words."""
        if not self._sample.graph_posterior:
            return "the declared graph"
        edges = f"each of its edges with probability {self.question.model.priors.edge_probability:g}"
        return f"every permitted causal order is equally likely, and has {edges}"

    @property
    def assumptions(self) -> list[str]:
        """The assumptions that the posterior needs, one clause each.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> "effects are linear" in pplci.posterior(data, "dose", "response").assumptions
        True
        """
        pair = SolvedPair(self.question, PairDiagnostics(), self.cause, self.outcome, is_named=True)
        return [*list_model_assumptions(pair), *list_design_assumptions(pair), "the priors describe what is known"]

    @cached_property
    def conflict(self) -> str | None:
        """How the posterior conflicts with the default method's set, which assumes less, or None.

        It conflicts if that set holds less than half of its mass. The set is computed on first use.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.posterior(data, "dose", "response").conflict is None
        True
        """
        default = self._default
        if isinstance(default, str):
            return None
        is_inside = np.zeros(self.continuous.shape, bool)
        for low, high in default.intervals:
            is_inside |= (low <= self.continuous) & (self.continuous <= high)
        agreement = self.probability_zero * (default.null_value in default)
        agreement += (1 - self.probability_zero) * is_inside.sum() / max(is_inside.size, 1)
        if agreement >= _MIN_AGREEMENT:
            return None
        return (
            f"Only {agreement:.0%} of the posterior lies in the default method's "
            f"{messages.format_confidence_level(self.alpha)} confidence set, {default.text}. That set assumes less, so "
            "rely on it: a nonlinearity, a hidden cause or the prior may have moved the posterior."
        )

    @property
    def is_path_declared(self) -> bool:
        """Whether the declared knowledge decides if a path exists, so that `probability_zero` is no finding.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.posterior(data, "dose", "response", "dose -> response", sampler="exact").is_path_declared
        True
        """
        question, knowledge = self.question, self.question.knowledge
        is_possible = question.may_have_effect[0] and question.has_path(knowledge.allowed)
        return bool(question.has_path(knowledge.required) or not is_possible)

    @property
    def notes(self) -> list[str]:
        """How the data were preprocessed, and any caveats."""
        notes = [*self._warnings, *self.data.notes]
        if isinstance(self._default, str):
            reason = self._default.removesuffix(" Use the method 'lrt', or posterior.")
            notes.append(f"The posterior was not compared with the default method's set. {reason}")
        notes += describe_modeled_values(self._sample.problem)
        if self._sample.regression_draws and not self.question.knowledge.has_one_graph:
            notes.append(_FAMILY_FORM_NOTE)
        always_targeted = [self.data.variables[node] for node in np.flatnonzero(self.data.targeted.all(axis=0))]
        if always_targeted:
            names = format_names(always_targeted)
            notes.append(f"Every row intervenes on {names}, so effects on or through it rest on the prior.")
        if not self.is_path_declared and self._sample.graph_posterior and not self._has_exact_zero:
            # A proportion's standard error is largest at one half.
            regressions = self._sample.regression_draws
            error = 0.5 / min(self.draws.size, regressions.effective_draw_count if regressions else np.inf) ** 0.5
            notes.append(f"P(no effect) is counted from the draws, with a standard error of at most {error:.3f}.")
        return notes

    @cached_property
    def idata(self) -> Any:
        """The `xarray.DataTree` that ArviZ takes. Its posterior holds `effect` and the parameters."""
        return build_tree(self._groups | self._data_groups if self._sample.groups else self._groups)

    @property
    def model(self) -> Any:
        """The `pm.Model` of `Model.to_pymc`. `idata` has all its free variables, so PyMC's functions take the two.

        Raises
        ------
        NotApplicableError
            If the posterior averages over graphs.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> [variable.name for variable in pplci.posterior(data, "dose", "response", "dose -> response").model.free_RVs]
        ['variance', 'weight', 'level']
        """
        return self._compiled.model

    @property
    def divergences(self) -> int:
        """The number of NUTS transitions that diverged. Independent draws have none."""
        return int(self._groups["sample_stats"]["diverging"].sum()) if self._uses_nuts else 0

    @property
    def problems(self) -> list[str]:
        """Signs of poor sampling, each with what to try. Independent draws have none."""
        if (weighted := self._sample.regression_draws) and (
            not weighted.pareto_k <= MAX_PARETO_K or weighted.effective_draw_count < MIN_ESS
        ):
            return [
                f"The importance weights have Pareto k = {weighted.pareto_k:.2f} (at most {MAX_PARETO_K} is reliable) "
                f"and an effective sample size of {weighted.effective_draw_count:.0f} (at least {MIN_ESS}), so the "
                "draws may be biased. Raise draws, declare the graph, or use the method 'split'."
            ]
        if not self._uses_nuts:
            return []
        r_hat = self._summary["r_hat"].max()
        ess = self._summary[["ess_bulk", "ess_tail"]].min(axis=None)
        problems = []
        if self.divergences:
            problems.append(f"{self.divergences} transitions diverged, so the draws may be biased. Try tighter priors.")
        if r_hat > MAX_R_HAT:
            problems.append(f"R-hat reaches {r_hat:.3f}, above {MAX_R_HAT}: the chains disagree. Raise tune and draws.")
        if ess < MIN_ESS:
            problems.append(f"The effective sample size falls to {ess:.0f}, below {MIN_ESS}. Raise draws.")
        return problems

    def summary(self) -> pd.DataFrame:
        """Moments, the highest-density interval at 1 - alpha, effective sample sizes and R-hat.

        Returns
        -------
        pandas.DataFrame
            A row for the effect and, on a known graph, for each parameter. The columns are `mean`, `sd`,
            `hdi_low`, `hdi_high`, `mcse_mean`, `ess_bulk`, `ess_tail` and `r_hat`.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.posterior(data, "dose", "response").summary()["mean"].round(2)  # doctest: +SKIP
        effect    0.48
        Name: mean, dtype: float64
        """
        return self._summary.copy()

    def with_log_likelihood(self) -> Any:
        """`idata` with each observation's log-likelihood, for `arviz.loo` and `arviz.psense_summary`.

        Returns
        -------
        arviz.InferenceData or xarray.DataTree
            Its group `log_likelihood` holds the variable `rows`, as `(chain, draw, observation)`. On a known graph
            it also has `log_prior`, `observed_data` and `constant_data`.

        Raises
        ------
        BudgetError
            If draws times observations would take too much memory.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.posterior(data, "dose", "response", draws=50).with_log_likelihood().log_likelihood["rows"].shape
        (4, 50, 350)
        """
        groups = add_log_likelihood(self._sample, self._groups)
        if self._sample.graph_posterior:
            return build_tree(groups)
        from pplci.bayes.model_draws import compute_log_prior

        log_prior = compute_log_prior(self._compiled, self._groups["posterior"])
        return build_tree(groups | self._data_groups | {"log_prior": log_prior})

    def with_predictions(self) -> Any:
        """`with_log_likelihood` with predictive draws and prior draws, for ArviZ's checks.

        Returns
        -------
        xarray.DataTree
            It adds the groups `prior`, `prior_predictive` and `posterior_predictive`. In the last two, each node is
            drawn given its observed parents.

        Raises
        ------
        NotApplicableError
            If the posterior averages over graphs.
        BudgetError
            If draws times observations would take too much memory.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> result = pplci.posterior(data, "dose", "response", "dose -> response", draws=20)
        >>> result.with_predictions().posterior_predictive["response"].shape[:2]
        (4, 20)
        """
        from pplci.bayes.model_draws import draw_predictions, draw_prior

        check_pointwise_size(self.draws.size, len(self.data) * len(self.model.observed_RVs))
        tree, seed = self.with_log_likelihood(), self.question.random_seed
        posterior = self._groups["posterior"]
        tree["posterior_predictive"] = draw_predictions(self._sample.problem, self.model, posterior, seed)
        tree["prior"] = prior = draw_prior(self._sample.problem, self.draws.shape[1], seed)
        tree["prior_predictive"] = draw_predictions(self._sample.problem, self.model, prior, seed)
        return tree

    def to_netcdf(self, path: FilePath) -> None:
        """Write `idata` to a file that `arviz.from_netcdf` reads.

        Parameters
        ----------
        path
            The file to write or replace.

        Raises
        ------
        PplciError
            If h5py is not installed, the file cannot be written, or the data were read from it.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.posterior(data, "dose", "response", draws=50).to_netcdf("draws.nc")
        """
        write_netcdf(self.idata, path, self.data.sources)

    def predictive_check(self) -> pd.DataFrame:
        """Compare each variable's mean and standard deviation, in each regime, with those that the posterior predicts.

        Returns
        -------
        pandas.DataFrame
            A row for each `regime`, `variable` and `statistic`. It has the `observed` value, the predicted
            range from `low` to `high`, and a two-sided `pvalue`.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> list(pplci.posterior(data, "dose", "response").predictive_check().columns)
        ['regime', 'variable', 'statistic', 'observed', 'low', 'high', 'pvalue']
        """
        return self._callbacks.check_predictions(self.question, self._sample)

    def to_row(self) -> dict[str, Any]:
        """The one row of `to_frame`.

        Returns
        -------
        dict
            A value for each column.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.posterior(data, "dose", "response").to_row()["guarantee"]
        'Bayesian'
        """
        return {
            "cause": self.cause,
            "outcome": self.outcome,
            "method": "posterior",
            **self.credible_set.to_row(),
            "alpha": self.alpha,
            "guarantee": "Bayesian",
            "probability_zero": self.probability_zero,
            "notes": " ".join(self.problems + self.notes),
            **estimand_messages.build_estimand_columns(self.question),
            **self._summarize_effect(),
        }

    def _summarize_effect(self) -> dict[str, float]:
        """The mean and the standard deviation, taken on the log scale for a ratio. NaN if a path is in doubt."""
        effects, credible_set = self._continuous_effects, self.credible_set
        mean, deviation = (effects.mean(), effects.std()) if credible_set.intervals else (0.0, 0.0)
        if credible_set.intervals and credible_set.structural_zero:
            mean = deviation = np.nan
        estimate = self.question.estimand.to_reported_scale(np.array(mean))
        return {"estimate": float(estimate), "standard_error": float(deviation)}

    def to_frame(self) -> pd.DataFrame:
        """The credible set as a table.

        Returns
        -------
        pandas.DataFrame
            One row like a confidence set's, with `probability_zero` and without the model check.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.posterior(data, "dose", "response").to_frame()[["method", "excludes_zero"]]
              method  excludes_zero
        0  posterior           True
        """
        return pd.DataFrame([self.to_row()])

    def to_dict(self) -> dict[str, Any]:
        """The credible set, and how it was made, as plain JSON.

        Returns
        -------
        dict
            It holds no draws. For those, see `to_netcdf`.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.posterior(data, "dose", "response").to_dict()["computation"]
        '4,000 independent draws from the exact posterior'
        """
        fields = {
            "cause": self.cause,
            "outcome": self.outcome,
            **estimand_messages.build_estimand_json(self.question),
            "alpha": self.alpha,
            "probability_zero": self.probability_zero,
            "is_path_declared": self.is_path_declared,
            "conflict": self.conflict,
            "assumptions": self.assumptions,
            "computation": self.computation,
            "graph_prior": self.graph_prior,
            "divergences": self.divergences,
            **({} if self.pareto_k is None else {"pareto_k": self.pareto_k}),
            "problems": self.problems,
            "notes": self.notes,
            "model_check": self.model_check.to_dict(),
            **self.credible_set.to_dict(),
        }
        return self._add_json_header(fields)

    def _draw(self, ax: Canvas) -> Axes:
        return plot_with_posterior([], self, Title(estimand_messages.format_plot_title(self.question)), ax)

    def plot_predictive(self, ax: Canvas = None) -> Axes:
        """Draw the 30 most extreme rows of `predictive_check`, each against its predicted range.

        Parameters
        ----------
        ax
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> ax = pplci.posterior(data, "dose", "response").plot_predictive()
        """
        from pplci.report.diagnostic_plots import plot_predictive

        return plot_predictive(self.predictive_check(), ax)

    def _describe(self) -> Description:
        level = messages.format_confidence_level(self.alpha)
        estimand = estimand_messages.format_headline_estimand(self.question)
        return [
            *list_posterior_warnings(self),
            *messages.list_check_warnings(self.model_check, "So this posterior is of a model that does not fit."),
            *messages.list_variance_warnings(self.model_check, "this posterior"),
            Headline(f"{level} credible set for the {estimand}", self.credible_set.text),
            Entries([*_list_entries(self), Entry("Model check", messages.format_check_status(self.model_check))]),
        ]

    @cached_property
    def model_check(self) -> ModelCheck:
        """The same check that a `ConfidenceSet` has. It is computed on first use."""
        default = self._default
        # With incomplete columns, the default's set may be from more observations.
        is_other_model = self._sample.graph_posterior and not self.question.model.linear
        if isinstance(default, str) or len(default.question.data) != len(self.data) or is_other_model:
            return self._callbacks.check_model(self.question)
        return default.model_check

    @cached_property
    def _default(self) -> ConfidenceSet | str:
        return self._callbacks.solve_default(self.question)

    @property
    def _warnings(self) -> list[str]:
        """The notes that are printed before the answer."""
        return [warning for warning in (self.conflict, self._identification_warning) if warning]

    @cached_property
    def _identification_warning(self) -> str | None:
        return self._callbacks.check_identification(self.question)

    @property
    def _uses_nuts(self) -> bool:
        return "sample_stats" in (self._sample.groups or ())

    def _label_matrix(self, matrix: Floats | Mask) -> pd.DataFrame:
        """Label a `(from, to)` matrix, and clear its diagonal."""
        names = list(self._sample.problem.data.variables)
        off_diagonal = np.where(np.eye(len(names), dtype=bool), 0.0, matrix)
        return pd.DataFrame(off_diagonal, pd.Index(names, name="from"), pd.Index(names, name="to"))

    @cached_property
    def _groups(self) -> dict[str, Any]:
        """ArviZ's groups, as xarray datasets by name."""
        return build_groups(self._sample, {"effect": (("chain", "draw"), self.draws)})

    @cached_property
    def _compiled(self) -> "CompiledModel":
        if self._sample.graph_posterior:
            raise NotApplicableError(
                "This posterior averages over graphs, so it has no one PyMC model. Declare a graph."
            )
        from pplci.compiler.layout import Layout
        from pplci.compiler.pymc_model import CompiledModel

        return CompiledModel(Layout(self._sample.problem))

    @property
    def _data_groups(self) -> dict[str, Any]:
        from pplci.bayes.model_draws import get_constant_data, get_observed_data

        return {"observed_data": get_observed_data(self.model), "constant_data": get_constant_data(self.model)}

    def __getstate__(self) -> dict[str, Any]:
        """A PyMC model cannot be pickled, so it is compiled again on use."""
        return {name: value for name, value in super().__getstate__().items() if name != "_compiled"}

    @cached_property
    def _summary(self) -> pd.DataFrame:
        from pplci.bayes.summaries import summarize_draws

        posterior = self._groups["posterior"]
        variable_names = ["effect"]
        # Across graphs a parameter has no one meaning. `level` only restates the intercept for the sampler.
        if not self._sample.graph_posterior:
            variable_names += [name for name in posterior.data_vars if name not in ("effect", "level")]
            # Group effects and unobserved values would outnumber the parameters.
            variable_names = [
                name for name in variable_names if _SUMMARIZED_DIMENSIONS.issuperset(posterior[name].dims)
            ]
        return summarize_draws(posterior[variable_names], self.alpha)


def build_null_probability_entry(posterior: Posterior, suffix: str = "") -> Entry:
    """`suffix` follows a probability that the data determined."""
    text = f"{posterior.probability_zero:.3f}{suffix}"
    if posterior.is_path_declared:
        verb = "requires" if posterior.continuous.size else "rules out"
        estimand = posterior.question.estimand
        path = f"a path from {estimand.format_causes(posterior.cause)} to {posterior.outcome}{estimand.format_route()}"
        text = f"not estimated, as the model {verb} {path}"
    return Entry("P(no effect)", text)


def _list_entries(posterior: Posterior) -> list[Entry]:
    entries = [build_null_probability_entry(posterior)]
    if posterior.continuous.size:
        label = "Mean" if posterior.is_path_declared else "Mean otherwise"
        entries.append(Entry(label, f"{posterior.continuous.mean():.4g}"))
    if not isinstance(default := posterior._default, str):
        basis = (
            "rests on the experiment, and allows for hidden causes" if default.route == "experiment" else "assumes less"
        )
        entries.append(Entry("Default's set", f"{default.text}, which {basis}"))
    return [
        *entries,
        Entry("Assumes", "; ".join(posterior.assumptions)),
        Entry("Computed by", posterior.computation),
        Entry("Graph prior", posterior.graph_prior),
        *messages.list_graph_entries(posterior.question.problem, posterior.outcome),
        *messages.list_data_entries(posterior.data),
        *messages.list_note_entries(note for note in posterior.notes if note not in posterior._warnings),
    ]


def list_posterior_warnings(posterior: Posterior) -> list[WarningBlock]:
    warnings = [WarningBlock(f"POOR SAMPLING: {problem}") for problem in posterior.problems]
    if posterior._identification_warning:
        warnings.insert(0, WarningBlock(f"RESTS ON THE PRIOR: {posterior._identification_warning}"))
    if posterior.conflict:
        warnings.insert(0, WarningBlock(f"POSTERIOR CONFLICTS WITH THE DEFAULT: {posterior.conflict}"))
    return warnings


def plot_with_posterior(rows: Sequence[SetRow], posterior: Posterior | None, title: Title, canvas: Canvas) -> Axes:
    """A forest plot of `rows` and any `posterior`, whose warning is shown unless `title` has one."""
    from pplci.report.set_plots import PosteriorRow, plot_sets

    if posterior is None:
        return plot_sets(rows, None, title, canvas)
    if title.warning is None and posterior.conflict:
        title = Title(title.text, "The posterior conflicts with the default's set")
    if title.warning is None and (posterior._identification_warning or posterior.problems):
        title = Title(title.text, "Rests on the prior" if posterior._identification_warning else "Poor sampling")
    curve = None
    if posterior.continuous.size >= _MIN_DRAWS_FOR_DENSITY:
        grid, densities = estimate_density(posterior._continuous_effects)
        curve = posterior.question.estimand.to_reported_scale(grid), densities
    return plot_sets(rows, PosteriorRow(posterior.credible_set, posterior.probability_zero, curve), title, canvas)


def describe_posterior_section(posterior: Posterior) -> Description:
    summary = posterior.summary()[list(_SUMMARY_HEADERS)].head(_MAX_REPORTED_PARAMETERS)
    rows = [
        (name, *("–" if pd.isna(value) else f"{value:.4g}" for value in values))
        for name, *values in summary.itertuples()
    ]
    section: Description = [
        Heading("Posterior diagnostics"),
        Entries([*_list_entries(posterior), Entry("Divergences", str(posterior.divergences))]),
        Table(rows, header=("", *_SUMMARY_HEADERS.values())),
    ]
    if len(posterior.data) > _MAX_PREDICTED_OBSERVATIONS or len(posterior.data.regimes) > _MAX_PREDICTED_REGIMES:
        return [*section, Paragraph("Left out, as it would take long: the posterior's predictive_check().")]
    caption = "Each regime's means and SDs against those that the posterior predicts. A few fall outside by chance."
    return [*section, Plot(posterior.plot_predictive, caption)]
