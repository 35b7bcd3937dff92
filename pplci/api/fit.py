"""Maximum likelihood."""

from pplci.api.model import Model, as_model
from pplci.dataset.dataset import Dataset, ensure_dataset
from pplci.errors import check_keywords
from pplci.estimators.profile.inference import fit_maximum_likelihood
from pplci.problem.problem import Problem
from pplci.problem.roles import RoleRequest
from pplci.progress import show_progress
from pplci.results.fit import Fit


@check_keywords
def fit(data: Dataset, model: Model | None = None) -> Fit:
    """The maximum-likelihood parameters of the known graph, or of the complete graph along the best order.

    Other orders may fit as well as the best. For what the data establish, use `effect`.

    Parameters
    ----------
    data
        The data, from `read`, `Dataset` or `simulate`.
    model
        What is assumed. By default: linear, Gaussian, and any DAG. A bare graph is taken as known.

    Returns
    -------
    Fit
        The log-likelihood, and a graph that carries the estimates.

    Raises
    ------
    DataError
        If a variable can be fitted exactly, so that the likelihood has no maximum.
    ModelError
        If the model does not match the data's variables or interventions.
    NotApplicableError
        With partial variances; or with equal variances and non-Gaussian noise on an unknown graph; or with
        unmeasured confounders in a model that is not linear and Gaussian.
    BudgetError
        If the search for the best order would pass its limit of time or memory.

    Examples
    --------
    >>> data = pplci.read("examples/trial.csv", intervention="do")
    >>> pplci.fit(data, "dose -> marker -> response")
    Log-likelihood: -1253.63...
    <BLANKLINE>
    dose -> marker      weight 0.602196
    marker -> response  weight 0.582507
    ...
    """
    problem = Problem.bind(ensure_dataset(data), as_model(model), RoleRequest(adjust_for_early_tiers=True))
    with show_progress("Fitting"):
        fitted = fit_maximum_likelihood(problem)
    # The fitted graph has no latent nodes, and may have edges in place of paths through them.
    fitted_model = problem.model
    if fitted_model.latent:
        fitted_model = Model(fitted.graph, intercept=fitted_model.intercept, confounding=fitted_model.confounding)
    return Fit(fitted.loglik, fitted.graph, fitted_model, problem.data, (*problem.data.notes, *fitted.notes))
