"""The default method: each replicate and pair takes the first row of `ROUTES` that applies to it.

The route follows from the design, the declarations and the model check, never from which set is narrower.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pplci.answers.answer import Answer
from pplci.answers.combination import PartialAnswer, unite_answers
from pplci.answers.diagnostics import PairDiagnostics, Route
from pplci.arrays import Floats, Ints, Mask
from pplci.diagnostics.model_check import exceeds_search_budget, has_heteroskedastic_binary, is_structure_rejected
from pplci.errors import BudgetError
from pplci.methods.alternatives import AlternativeStructures, ExperimentWithTiers, build_tier_view
from pplci.methods.ancestral import Ancestral, depends_on_hard_interventions
from pplci.methods.censoring import UnidentifiedTail
from pplci.methods.experiment import ArmInstrument, ExperimentMethod, has_experiment
from pplci.methods.identification import GraphIdentification, has_declared_instrument
from pplci.methods.likelihood_ratio import RobustLikelihoodRatio
from pplci.methods.method import ProfiledMethod
from pplci.methods.sequential import SequentialRegression, reduce_to_total_effect
from pplci.methods.two_stage import RobustTwoStage
from pplci.problem.question import Question
from pplci.problem.requirements import ProblemFeature
from pplci.problem.undeclared import require_numeric_regression
from pplci.search_limits import SearchLimits

_TWO_STAGE = RobustTwoStage()
_IDENTIFICATION = GraphIdentification()
_ROBUST_LRT = RobustLikelihoodRatio()
_UNIDENTIFIED_TAIL = UnidentifiedTail()
_EXPERIMENT = ExperimentMethod(cross_check=True, assumes_linearity=False)
_EXPERIMENT_WITHOUT_GRAPH = ExperimentMethod(cross_check=True, ignore_graph=True, assumes_linearity=False)
_ARM_INSTRUMENT = ArmInstrument()
_EXPERIMENT_WITH_TIERS = ExperimentWithTiers(cross_check=True, assumes_linearity=False)
_ANCESTRAL = Ancestral(assumes_linearity=False)
_SEQUENTIAL = SequentialRegression()
_ALTERNATIVES = AlternativeStructures()
"""It adds nothing to a set unless the data contradict the structure."""
_METHODS_AFTER_TWO_STAGE = (
    _IDENTIFICATION,
    _ROBUST_LRT,
    _UNIDENTIFIED_TAIL,
    _EXPERIMENT,
    _EXPERIMENT_WITHOUT_GRAPH,
    _EXPERIMENT_WITH_TIERS,
    _ANCESTRAL,
    _SEQUENTIAL,
)


class RouteRule(NamedTuple):
    route: Route
    features: ProblemFeature
    """The rule applies only to a problem that has all of these."""
    condition: Callable[[Question], Mask | bool] | None
    """Where it then applies, broadcast to `(replicate, pair)`. None for everywhere."""
    methods: tuple[ProfiledMethod, ...]
    """The set is the union of theirs. The last one gives the assumptions."""
    reason: str
    """It completes "two-stage, as ..."."""

    def format_reason(self, question: Question) -> str:
        """For a question about one pair."""
        cause = question.names(0)[0]
        no_experiment = f"{cause} has no experiment to use"
        if question.model.confounding == "none":
            no_experiment = "it is declared that no common cause is hidden"
        # The printed check is of the declared families, but the route follows that of the linear model.
        is_undeclared = _drop_unused_declarations(question) is not question
        graph = "a linear model on the declared graph" if is_undeclared else "the declared graph"
        return self.reason.format(cause=cause, no_experiment=no_experiment, graph=graph)


def _prefers_experiment(question: Question) -> Mask | bool:
    """With confounding="none", pooling all regimes is valid, and gives a narrower set."""
    return ProblemFeature.NO_CONFOUNDING not in question.problem.features and has_experiment(question)


def _fails_model_check(question: Question) -> Mask:
    return is_structure_rejected(question.problem)[:, None]


def _experiment_overrides_graph(question: Question) -> Mask | bool:
    # Without an experiment on a cause, this rule does not need the model check.
    if not question.data.targeted[:, question.pairs[:, 0]].any():
        return False
    return has_experiment(replace(question, problem=question.problem.without_graph())) & _fails_model_check(question)


def _experiment_overrides_zero(question: Question) -> Mask | bool:
    """Where declared edges, and not the tiers, rule out a path."""
    pairs = tuple(question.pairs.T)
    is_zero = ~question.knowledge.possible_ancestor_matrix[pairs] & question.data.targeted.any(axis=0)[pairs[0]]
    if not is_zero.any():
        return False
    with_tiers = replace(question, problem=question.problem.memoize(build_tier_view))
    is_zero &= with_tiers.knowledge.possible_ancestor_matrix[pairs]
    return bool(is_zero.any()) and is_zero & has_experiment(with_tiers) & _fails_model_check(question)


def _drop_unused_declarations(question: Question) -> Question:
    """Solve as if no mechanism or discrete family were declared, unless the likelihood ratio can use the mechanisms.

    A declared family alone says nothing about the mean that the adaptive estimator would not find.
    """
    model, problem = question.model, question.problem
    if ProblemFeature.CENSORING in problem.features:
        return question
    has_likelihood = question.estimand.is_default and not problem.features & _NO_LIKELIHOOD
    if model.linear or (model.mechanisms and model.has_plain_nodes and has_likelihood):
        return question
    require_numeric_regression(question)
    return replace(question, problem=problem.as_linear_gaussian())


_NO_LIKELIHOOD = (
    ProblemFeature.SAMPLING_WEIGHTS
    | ProblemFeature.IMPUTED_VALUES
    | ProblemFeature.LATENT_VARIABLES
    | ProblemFeature.ANY_CONFOUNDING
)
_ANY_PROBLEM = ProblemFeature(0)
_HAS_EXPERIMENT = "{cause} has an experiment of its own, which needs no model of the other variables"
_GRAPH_CONTRADICTED = "the rows contradict {graph}, and {cause} has an experiment of its own"
_GRAPH_DECLARED = "a graph is declared"

ROUTES = (
    RouteRule(
        Route.GRAPH,
        ProblemFeature.CENSORING,
        None,
        (_UNIDENTIFIED_TAIL,),
        "a variable is censored, and no row shows its mean beyond the bounds",
    ),
    RouteRule(
        Route.SEQUENTIAL,
        _ANY_PROBLEM,
        lambda question: question.estimand.is_compound,
        (_SEQUENTIAL,),
        "the effect is of setting several variables",
    ),
    RouteRule(
        Route.EXPERIMENT_OVER_ZERO,
        _ANY_PROBLEM,
        _experiment_overrides_zero,
        (_EXPERIMENT_WITH_TIERS,),
        "the model check failed, and {cause} has an experiment of its own to test a path that was declared absent",
    ),
    # Any confounding is allowed.
    RouteRule(Route.EXPERIMENT, ProblemFeature.ANY_CONFOUNDING, has_experiment, (_EXPERIMENT,), _HAS_EXPERIMENT),
    RouteRule(
        Route.DECLARED_INSTRUMENT,
        ProblemFeature.ANY_CONFOUNDING,
        has_declared_instrument,
        (_IDENTIFICATION,),
        "any cause may be hidden, but the graph declares an instrument for {cause}",
    ),
    RouteRule(
        Route.ANCESTRAL_ANY_CONFOUNDING,
        ProblemFeature.ANY_CONFOUNDING,
        None,
        (_ALTERNATIVES, _ANCESTRAL),
        "any cause may be hidden, and {cause} has no experiment to use",
    ),
    # No graph is declared.
    RouteRule(Route.EXPERIMENT, ProblemFeature.NO_DECLARED_GRAPH, _prefers_experiment, (_EXPERIMENT,), _HAS_EXPERIMENT),
    RouteRule(
        Route.ANCESTRAL_BOUNDED_CONFOUNDING,
        ProblemFeature.NO_DECLARED_GRAPH | ProblemFeature.BOUNDED_CONFOUNDING,
        None,
        (_ALTERNATIVES, _ANCESTRAL),
        "{no_experiment}, and a hidden cause could mislead a test of the order",
    ),
    RouteRule(
        Route.ANCESTRAL_OVER_BUDGET,
        ProblemFeature.NO_DECLARED_GRAPH,
        lambda question: exceeds_search_budget(question.problem),
        (_ALTERNATIVES, _ANCESTRAL),
        "{no_experiment}, and testing all orders would take too long, so only experiments and declared knowledge rule "
        "one out",
    ),
    RouteRule(
        Route.ANCESTRAL_AFTER_FAILURE,
        ProblemFeature.NO_DECLARED_GRAPH,
        _fails_model_check,
        (_ALTERNATIVES, _TWO_STAGE, _ANCESTRAL),  # Two-stage stays, as a batch effect can fake an ancestral relation.
        "{no_experiment}, and the model check failed, so only experiments and declared knowledge rule out an order",
    ),
    RouteRule(
        Route.ANCESTRAL_HETEROSKEDASTIC,
        ProblemFeature.NO_DECLARED_GRAPH,
        lambda question: has_heteroskedastic_binary(question.problem)[:, None],
        (_ALTERNATIVES, _TWO_STAGE, _ANCESTRAL),
        "{no_experiment}, and a 0/1 variable's variance changes with its mean, which could mislead a test of the order",
    ),
    RouteRule(
        Route.ANCESTRAL_POSSIBLY_SOFT,
        ProblemFeature.NO_DECLARED_GRAPH,
        depends_on_hard_interventions,
        (_ALTERNATIVES, _TWO_STAGE, _ANCESTRAL),
        "{no_experiment}, and an intervention may only have pushed its target, which could mislead a test of the order "
        "(if all set their targets, declare soft=False or --no-soft)",
    ),
    RouteRule(
        Route.TWO_STAGE,
        ProblemFeature.NO_DECLARED_GRAPH,
        None,
        (_ALTERNATIVES, _TWO_STAGE),
        "{no_experiment}, and the rows do not contradict the linear model",
    ),
    # The declared graph is no DAG. Its set may be wider than the experiment's, and a failed check must not narrow it.
    RouteRule(
        Route.EXPERIMENT_OVER_GRAPH,
        ProblemFeature.LATENT_VARIABLES,
        _experiment_overrides_graph,
        (_IDENTIFICATION, _EXPERIMENT_WITHOUT_GRAPH),
        _GRAPH_CONTRADICTED,
    ),
    RouteRule(Route.GRAPH, ProblemFeature.LATENT_VARIABLES, None, (_ALTERNATIVES, _IDENTIFICATION), _GRAPH_DECLARED),
    RouteRule(
        Route.EXPERIMENT_OVER_GRAPH,
        ProblemFeature.UNDIRECTED_EDGES,
        _experiment_overrides_graph,
        (_TWO_STAGE, _EXPERIMENT_WITHOUT_GRAPH),
        _GRAPH_CONTRADICTED,
    ),
    RouteRule(Route.GRAPH, ProblemFeature.UNDIRECTED_EDGES, None, (_ALTERNATIVES, _TWO_STAGE), _GRAPH_DECLARED),
    # A DAG is declared.
    RouteRule(
        Route.EXPERIMENT_OVER_GRAPH,
        _ANY_PROBLEM,
        _experiment_overrides_graph,
        (_EXPERIMENT_WITHOUT_GRAPH,),
        _GRAPH_CONTRADICTED,
    ),
    RouteRule(Route.GRAPH, ProblemFeature.NOT_LINEAR, None, (_ALTERNATIVES, _ROBUST_LRT), _GRAPH_DECLARED),
    RouteRule(Route.GRAPH, _ANY_PROBLEM, None, (_ALTERNATIVES, _TWO_STAGE), _GRAPH_DECLARED),
)
_WITHOUT_ARM_INSTRUMENT = ExperimentMethod.name, SequentialRegression.name
_BUDGET_RULE_INDEX = [rule.route for rule in ROUTES].index(Route.ANCESTRAL_OVER_BUDGET)


@dataclass(frozen=True)
class Auto(ProfiledMethod):
    alternatives: AlternativeStructures = _ALTERNATIVES
    name = "auto"
    has_closed_form = True
    supports_compound_estimands = True

    def solves_estimand(self, question: Question) -> bool:
        return True

    def solve(self, question: Question) -> Answer:
        question = _drop_unused_declarations(reduce_to_total_effect(question))
        rule_indices = _select_rules(question)
        try:
            parts = _solve_where_selected(_TWO_STAGE, question, rule_indices)
        except BudgetError:
            # How much a search can prune depends on the data, so it may exceed its budget only once it runs.
            parts, rule_indices = [], np.where(_uses_method(_TWO_STAGE, rule_indices), _BUDGET_RULE_INDEX, rule_indices)
        # The union keeps the diagnostics of its last part, which must be the route's own.
        parts = _solve_where_selected(self.alternatives, question, rule_indices) + parts
        for method in _METHODS_AFTER_TWO_STAGE:
            parts += _solve_where_selected(method, question, rule_indices)
        parts = _ARM_INSTRUMENT.solve_where(question, _pools_interventions(rule_indices)) + parts
        answer = unite_answers(question, parts)
        return _attach_routes(question, answer, rule_indices[0]) if len(rule_indices) == 1 else answer

    def profile(self, question: Question, values: Floats) -> Floats:
        """The least statistic of the route's methods, which all have the same critical value."""
        question = _drop_unused_declarations(reduce_to_total_effect(question))
        route = self.solve(question).details[tuple(question.pairs[0].tolist())].route
        assert route is not None
        methods = get_route_rule(route, question).methods
        methods += () if route.title in _WITHOUT_ARM_INSTRUMENT else (_ARM_INSTRUMENT,)
        return np.minimum.reduce([method.profile(question, values) for method in methods])


def get_route_rule(route: Route, question: Question) -> RouteRule:
    """The row of `ROUTES` by which `question` takes `route`."""
    rules = [rule for rule in ROUTES if rule.route is route]
    features = _drop_unused_declarations(question).problem.features
    return max(rules, key=lambda rule: rule.features in features)


def _select_rules(question: Question) -> Ints:
    """`(replicate, pair)`: the index of the first rule that applies. A condition is evaluated only if it is needed."""
    rule_indices = np.full((question.data.replicates, len(question.pairs)), -1)
    for index, rule in enumerate(ROUTES):
        if rule.features in question.problem.features and (is_unassigned := rule_indices < 0).any():
            rule_indices[is_unassigned & (rule.condition is None or rule.condition(question))] = index
    return rule_indices


def _uses_method(method: ProfiledMethod, rule_indices: Ints) -> Mask:
    return np.array([method in rule.methods for rule in ROUTES])[rule_indices]


def _pools_interventions(rule_indices: Ints) -> Mask:
    return np.array([rule.route.title not in _WITHOUT_ARM_INSTRUMENT for rule in ROUTES])[rule_indices]


def _solve_where_selected(method: ProfiledMethod, question: Question, rule_indices: Ints) -> list[PartialAnswer]:
    """Solve once for all the replicates and pairs whose rule includes `method`. The list is empty if there are none."""
    is_included = _uses_method(method, rule_indices)
    if not is_included.any():
        return []
    replicates, pairs = np.flatnonzero(is_included.any(axis=1)), np.flatnonzero(is_included.any(axis=0))
    problem = question.problem.select_replicates(replicates).replace_search_limits(SearchLimits.QUICK)
    answer = method.solve(replace(question, problem=problem).about(pairs))
    return [PartialAnswer(answer, replicates, pairs, is_included)]


def _attach_routes(question: Question, answer: Answer, rule_indices: Ints) -> Answer:
    """`rule_indices` is `(pair,)`."""
    # Most pairs of a large question have no other diagnostics, and share one record for each rule.
    empty, by_pair = PairDiagnostics(), {}
    shared = [PairDiagnostics(route=rule.route) for rule in ROUTES]
    for pair, index in zip(map(tuple, question.pairs.tolist()), rule_indices.tolist(), strict=True):
        own, routed = answer.details[pair], shared[index]
        by_pair[pair] = routed if own == empty else own._replace(route=routed.route)
    return replace(answer, details=by_pair)
