"""Whether the model fits, and where it does not."""

from pplci.api.model import Model, as_model
from pplci.api.screen import build_arms, describe_model_limit, fit_outcomes, is_too_wide_to_model
from pplci.dataset.dataset import Dataset, ensure_dataset
from pplci.diagnostics.inspection import inspect_model
from pplci.diagnostics.model_check import get_checked_view, run_model_check
from pplci.errors import NotApplicableError, check_keywords
from pplci.estimators.screens.calibration import calibrate_screen
from pplci.methods.held_out import predict_held_out_experiments
from pplci.problem.problem import Problem
from pplci.problem.roles import RoleRequest
from pplci.progress import show_progress
from pplci.results.diagnosis import DeferredCheck, Diagnosis
from pplci.results.screen_check import ScreenCheck
from pplci.results.screen_guides import tabulate_target_shifts
from pplci.structure.independence import get_unsupported_reason, is_order_testable

_MAX_CALIBRATED_OUTCOMES = 2_000


@check_keywords
def check(data: Dataset, model: Model | None = None) -> Diagnosis | ScreenCheck:
    """Run the model check, say where the model fails, and see whether it would have predicted each experiment.

    Parameters
    ----------
    data
        The data, from `read`, `Dataset` or `simulate`.
    model
        What is assumed. By default: linear, Gaussian, and any DAG. A bare graph is taken as known.

    Returns
    -------
    Diagnosis
        The result of the check, and which variable departs from the model, in which regime and in what way.
    ScreenCheck
        For a screen of more than 16 variables without a graph: whether its targets moved and its p-values hold.

    Raises
    ------
    NotApplicableError
        If the rows are too few to inspect, or the model is nonlinear and has unmeasured confounders.
    DataError, ModelError
        If the model does not match the data.
    BudgetError
        If the search for the best order would pass its limit of time or memory.

    Examples
    --------
    >>> data = pplci.read("examples/trial.csv", intervention="do")
    >>> pplci.check(data)
    Model check: passed (p = 0...)
    <BLANKLINE>
    No variable or regime stands out.
    ...

    A graph that leaves out true edges fails.

    >>> pplci.check(data, "age -> dose -> marker -> response").model_check.failed
    True
    """
    data, model = ensure_dataset(data), as_model(model)
    if is_too_wide_to_model(data, model):
        return _check_screen(data)
    return _diagnose_problem(Problem.bind(data, model, RoleRequest(adjust_for_early_tiers=True)))


def defer_check(problem: Problem) -> DeferredCheck:
    allows_independence_test = is_order_testable(problem) and get_unsupported_reason(problem) is None
    return DeferredCheck(problem, run_model_check, _diagnose_problem, allows_independence_test)


def _diagnose_problem(problem: Problem) -> Diagnosis:
    with show_progress("Checking the model"):
        problem = get_checked_view(problem)
        inspection = inspect_model(problem)
    return Diagnosis(
        model_check=inspection.model_check,
        findings=inspection.findings,
        order=inspection.order,
        residuals=inspection.residuals,
        data=problem.data,
        notes=inspection.notes,
        problem=problem.copy_without_cache(),
        _predict_held_out=predict_held_out_experiments,
    )


def _check_screen(data: Dataset) -> ScreenCheck:
    if not data.targets:
        raise NotApplicableError(f"There is nothing to check: no row has a target, and {describe_model_limit(data)}.")
    skipped = dict.fromkeys(("model check", "predictions"), describe_model_limit(data))
    with show_progress("Checking the screen"):
        fits, notes = fit_outcomes(build_arms(data, data.targets), None, max_outcomes=_MAX_CALIBRATED_OUTCOMES)
        shifts = tabulate_target_shifts(fits, alpha=0.05)
        return ScreenCheck(shifts, calibrate_screen(fits), skipped, [*data.notes, *notes])
