"""Compare candidate graphs by their leave-one-out predictive accuracy."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from pplci.api.model import as_model
from pplci.bayes.checks import check_pointwise_size
from pplci.bayes.inference_data import add_log_likelihood, build_groups, build_tree
from pplci.bayes.sampling import check_posterior_requirements, sample_posterior
from pplci.bayes.summaries import compare_loo, compute_pointwise_loo
from pplci.dataset.dataset import Dataset
from pplci.errors import ModelError, check_keywords
from pplci.problem.question import Question
from pplci.progress import track_progress

_CHAIN_COUNT = 4


@check_keywords
def compare_graphs(data: Dataset, models: Mapping[str, Any], *, draws: int = 500, random_seed: int = 0) -> pd.DataFrame:
    """Rank models by how well they predict a row that is left out, with ArviZ's PSIS-LOO.

    Only interventions, or assumptions such as non-Gaussian noise, can separate Markov-equivalent graphs.

    Parameters
    ----------
    data
        The data.
    models
        By name, each `Model` or graph. All must have the same variables.
    draws
        The posterior draws in each of four chains. They are exact where possible, and otherwise from NUTS.
    random_seed
        The seed of the draws.

    Returns
    -------
    pandas.DataFrame
        A row for each model, best first. `elpd` is the expected log predictive density, and `se` its
        standard error. `difference` is the shortfall from the best, with the standard error
        `difference_se`. `unreliable_rows` counts the rows whose Pareto k is above 0.7.

    Raises
    ------
    ModelError
        If there is no model, or the models differ in their variables.
    BudgetError
        If draws times rows would not fit in memory.

    Examples
    --------
    >>> data = pplci.read("examples/trial.csv", intervention="do")
    >>> rivals = {"reversed": "response -> marker -> dose", "forward": "dose -> marker -> response"}
    >>> table = pplci.compare_graphs(data, rivals, draws=50)
    >>> list(table.index)
    ['forward', 'reversed']
    >>> list(table.columns)
    ['elpd', 'se', 'difference', 'difference_se', 'unreliable_rows']
    """
    if not isinstance(models, Mapping):
        raise ModelError("models must give each model a name, as in {'forward': 'a -> b', 'reversed': 'b -> a'}.")
    questions = {
        name: Question.pose(data, [], as_model(model), random_seed=random_seed) for name, model in models.items()
    }
    if len({question.data.variables for question in questions.values()}) != 1:
        raise ModelError(
            "Give at least one model, and the same variables in each, so that they predict the same thing."
        )
    for question in questions.values():
        check_posterior_requirements(question, None, draws, _CHAIN_COUNT)
        check_pointwise_size(_CHAIN_COUNT * draws, len(question.data))
    named_questions = track_progress(questions.items(), "Comparing graphs", len(questions))
    return compare_loo({name: _compute_loo(question, draws) for name, question in named_questions})


def _compute_loo(question: Question, draws: int) -> Any:
    sampled = sample_posterior(question, None, draws, _CHAIN_COUNT)
    return compute_pointwise_loo(build_tree(add_log_likelihood(sampled, build_groups(sampled, {}))))
