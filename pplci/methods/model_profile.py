"""The likelihood-ratio and split tests for a variable of a user's PyMC model. This module loads PyMC."""

from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import chdtri

from pplci.answers.model_answer import ModelAnswer, PosteriorSample
from pplci.arrays import Floats
from pplci.errors import BudgetError, PplciError, UnsolvedError
from pplci.likelihood.compiled import quantities
from pplci.likelihood.compiled.fit import ModelLikelihood, compute_split_critical_value
from pplci.likelihood.compiled.objective import MAX_PARAMETERS
from pplci.likelihood.compiled.profile import ModelProfile
from pplci.likelihood.compiled.regularity import describe_roles, list_irregularities
from pplci.likelihood.compiled.units import draw_split
from pplci.likelihood.profile import Interval


class ModelTest:
    """The arguments are those of `profile_likelihood`. One fit serves all `elements` of the variable."""

    def __init__(
        self,
        model: Any,
        name: str,
        method: str,
        alpha: float,
        random_effects: Collection[str] | None,
        random_seed: int,
        idata: Any,
    ) -> None:
        self._method, self._alpha = method, alpha
        pymc_model = quantities.resolve_pymc_model(model)
        self.variable_name, self._tensor = quantities.find_variable(model, name)
        compiled = ModelLikelihood(pymc_model, random_effects, [self._tensor])
        self._graph = compiled.graph
        self._quantity = quantities.compile_variable(self._graph, self.variable_name, self._tensor)
        self.shape = self._quantity.evaluate(self._graph.initial_point).shape
        self.elements = quantities.list_elements(pymc_model, self.variable_name, self.shape, name)
        if len(self.elements) > MAX_PARAMETERS:
            example = self.elements[0].format_name(name)
            raise BudgetError(f"{name!r} has over {MAX_PARAMETERS:,} elements. Name one of them, such as {example!r}.")
        self._draws = None if idata is None else _extract_draws(model, idata, self.variable_name, self.shape)
        # The likelihood-ratio test fits and tests on the same data.
        self._full_fit = self._training_fit = self._tested_fit = compiled.fit()
        if method == "split":
            self._training_fit, self._tested_fit = map(
                compiled.fit, draw_split(self._graph, compiled.structure, random_seed)
            )

    @cached_property
    def _reference(self) -> float | UnsolvedError:
        """The deviance from which the statistic is measured, or the reason why there is none."""
        try:
            return self._tested_fit.compute_excess_deviance(self._training_fit)
        except UnsolvedError as error:
            return error

    @cached_property
    def _irregularities(self) -> tuple[str, ...]:
        return tuple(list_irregularities(self._full_fit)) if self._method == "lrt" else ()

    def solve(self, element: quantities.Element) -> ModelAnswer:
        estimand = self._quantity.select_element(element.position, self.shape)
        bounds = quantities.find_bounds(self._graph, self._tensor, self._quantity, element.position)
        chi2_threshold = float(chdtri(1, self._alpha))
        threshold = chi2_threshold if self._method == "lrt" else compute_split_critical_value(self._alpha)
        answer = ModelAnswer(
            element.format_name(self.variable_name), self._method, self._alpha, threshold, bounds, [bounds]
        )
        reference = self._reference
        if isinstance(reference, UnsolvedError):
            answer = answer._replace(failure=str(reference))
        else:
            profile = ModelProfile(self._tested_fit.objective, estimand, self._tested_fit.maxima, bounds)
            standard_error = profile.standard_error
            answer = answer._replace(
                intervals=profile.compute_intervals(reference + threshold),
                estimate=profile.estimate,
                standard_error=standard_error,
                compute_statistics=lambda values: profile.compute_deviances(values) - reference,
                irregularities=self._irregularities,
                failure="The optimizer did not converge at an endpoint." if profile.has_failed else None,
            )
        ratio_intervals: list[Interval] | None = None if answer.failure else answer.intervals
        if self._method == "split":
            # The estimate, and the set that a posterior is comparable with, come from all the data.
            answer, ratio_intervals = answer._replace(estimate=None, standard_error=None), None
            with suppress(UnsolvedError):
                full = ModelProfile(self._full_fit.objective, estimand, self._full_fit.maxima, bounds)
                answer = answer._replace(estimate=full.estimate, standard_error=full.standard_error)
                if self._draws is not None:
                    intervals = full.compute_intervals(chi2_threshold)
                    ratio_intervals = None if full.has_failed else intervals
        posterior = (
            None
            if self._draws is None
            else PosteriorSample(np.moveaxis(self._draws, 0, -1)[element.position], ratio_intervals)
        )
        return answer._replace(roles=describe_roles(self._tested_fit), posterior=posterior)


def _extract_draws(model: Any, idata: Any, name: str, shape: tuple[int, ...]) -> Floats:
    """Return the posterior draws of the variable `name`, `(draw, *shape)`."""
    posterior = getattr(idata, "posterior", None)
    if posterior is None or name not in posterior:
        raise PplciError(f"idata has no posterior draws of {name!r}. Pass the result of pm.sample for this model.")
    is_from_bambi = posterior.attrs.get("modeling_interface") == "bambi"
    if is_from_bambi and name.endswith("Intercept") and not quantities.is_bambi_model(model):
        raise PplciError(
            f"Bambi's {name!r} is not that of its backend, which centers the predictors. Pass the Bambi model."
        )
    draws = posterior[name].transpose("chain", "draw", ...).to_numpy()
    if np.prod(draws.shape[2:]) != np.prod(shape):
        raise PplciError(f"In idata, {name!r} has the shape {draws.shape[2:]}, but in the model it has {shape}.")
    return draws.reshape(-1, *shape)
