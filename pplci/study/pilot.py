"""Draw systems from the posterior given pilot data."""

from dataclasses import replace

import numpy as np

from pplci.bayes.conjugate import MAX_VARIABLES, ConjugatePosterior
from pplci.bayes.draws import Draws
from pplci.bayes.sampling import EXACT_SAMPLER_REQUIREMENTS, sample_posterior
from pplci.compiler.unobserved import has_latent_factors
from pplci.errors import BudgetError, NotApplicableError
from pplci.methods.ancestral import infer_ancestral_knowledge
from pplci.problem.question import Question
from pplci.simulation.system import System
from pplci.structure.order_tests import is_merging_quick

_ORDER_COUNT = 8
_RANDOM_ORDERS_NOTE = (
    f"The variables are too many to weigh their graphs, so the systems follow {_ORDER_COUNT} random orders that the "
    "pilot's experiments and your knowledge allow. Each chance to exclude 0 is only a rough guide."
)
_MAX_VARIABLE_COUNT = 200
"""Each order takes a regression for each variable on all before it, so the work grows as the fourth power."""


def draw_pilot_systems(question: Question, count: int) -> tuple[System, list[str]]:
    """`count` systems, and any notes on them. They have no latent confounders, whatever the analysis allows for."""
    if question.model.has_latent_variables and has_latent_factors(question.model):
        raise NotApplicableError(
            "A pilot cannot be simulated with latent factors. Plan from true parameters (--truth)."
        )
    unconfounded = replace(question, problem=question.problem.with_confounding(None))
    if question.model.graph is None and question.problem.variable_count > MAX_VARIABLES:
        return _draw_in_random_orders(unconfounded, count), [_RANDOM_ORDERS_NOTE]
    posterior = sample_posterior(unconfounded, None, draws=count, chains=1)
    return posterior.draws.build_systems(posterior.problem.model, question.data), []


def _draw_in_random_orders(question: Question, count: int) -> System:
    """From the posterior of the complete DAG of each order."""
    problem, rng = question.problem, np.random.default_rng(question.random_seed)
    EXACT_SAMPLER_REQUIREMENTS.check(problem.features)
    if problem.variable_count > _MAX_VARIABLE_COUNT or not is_merging_quick(problem):
        raise BudgetError(
            f"Drawing systems of {problem.variable_count} variables from this pilot would take too long. "
            "Declare the graph, select fewer variables, or plan from a model with true parameters (--truth)."
        )
    knowledge = infer_ancestral_knowledge(question)
    # A variable is no earlier than any of its ancestors, and has more ancestors than each.
    drawn = rng.random((_ORDER_COUNT, problem.variable_count, 1))
    latest = (drawn * (knowledge.precedes | np.eye(problem.variable_count, dtype=bool))).max(axis=1)
    orders = np.lexsort((np.broadcast_to(knowledge.precedes.sum(axis=0), latest.shape), latest))
    conjugate, each = ConjugatePosterior(question), -(-count // _ORDER_COUNT)
    graphs = knowledge.build_maximal_dags(orders)
    parts = [conjugate.draw(graph[None], each, rng) for graph in graphs]
    weights, intercepts, scales = (np.concatenate([part[field] for part in parts]) for field in (1, 2, 3))
    draws = Draws(graphs.repeat(each, axis=0), weights, intercepts, scales, parts[0].named_parameters)
    return draws.build_systems(question.model, question.data)
