"""`profile_likelihood`: a confidence set for a variable of any PyMC model."""

from collections.abc import Collection
from typing import Any, Literal

from pplci.errors import PplciError, check_keywords, require_alpha, require_seed, suggest_name
from pplci.progress import show_progress, track_progress
from pplci.results.profile_set import ProfileSet, ProfileSets

_METHODS = ("lrt", "split")


@check_keywords
def profile_likelihood(
    model: Any,
    var_name: str,
    *,
    method: Literal["lrt", "split"] = "lrt",
    alpha: float = 0.05,
    random_effects: str | Collection[str] | None = None,
    idata: Any = None,
    random_seed: int = 0,
) -> ProfileSet | ProfileSets:
    """A confidence set for a variable of a PyMC model, from its likelihood alone.

    The priors' densities are dropped, and their supports are kept. Other parameters are maximized over, and random
    effects are integrated out. A `pm.Potential` counts as likelihood.

    Parameters
    ----------
    model
        A `pm.Model` with continuous free variables, or a model of Bambi or pathmc.
    var_name
        The name of a free variable or a `pm.Deterministic`, or of one element, such as "beta[age]" or "beta[0]".
    method
        "lrt" inverts the likelihood-ratio test, with its chi-square threshold. "split" inverts the split test, which is
        wider, and valid at any sample size, at a boundary and in a mixture.
    alpha
        The set misses the truth with at most this probability.
    random_effects
        The names of all the free variables to integrate out. By default they are recognized from the model.
    idata
        The result of `pm.sample` for this model. The posterior is then shown beside the set, which it does not change.
    random_seed
        Selects the halves of the split test.

    Returns
    -------
    ProfileSet or ProfileSets
        The set of a scalar or of one element, or else a sequence with a set for each element.

    Raises
    ------
    ModelError
        For a discrete latent variable, a simulator, or a variable that may or may not be a random effect.
    NotApplicableError
        If `method` is "split" and the observations have no two independent halves, as in a time series.
    BudgetError
        Past 1,000 parameters or elements, or 500 random effects that are all coupled.

    Examples
    --------
    >>> import pymc as pm
    >>> with pm.Model() as model:
    ...     rate = pm.Exponential("rate", 1.0)
    ...     half_life = pm.Deterministic("half_life", 0.693 / rate)
    ...     lifetime = pm.Exponential("lifetime", rate, observed=[1.2, 0.4, 3.1, 2.2, 0.7, 5.3, 1.9, 0.2])
    >>> pplci.profile_likelihood(model, "half_life").text
    '[0.69, 2.85]'
    """
    if method not in _METHODS:
        raise PplciError(f"profile_likelihood has no method {method!r}. {suggest_name(method, _METHODS)}")
    require_alpha(alpha)
    require_seed(random_seed)
    if not isinstance(var_name, str):
        raise PplciError(f"var_name must be the name of a variable, not {type(var_name).__name__}.")
    from pplci.methods.model_profile import ModelTest

    names = [random_effects] if isinstance(random_effects, str) else random_effects
    with show_progress("Profiling the likelihood"):
        test = ModelTest(model, var_name, method, alpha, names, random_seed, idata)
        elements = track_progress(test.elements, "Profiling elements", len(test.elements))
        sets = [ProfileSet.from_answer(test.solve(element)) for element in elements]
    return ProfileSets(var_name, test.shape, sets) if test.shape and var_name == test.variable_name else sets[0]
