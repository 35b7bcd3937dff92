"""NUTS on the PyMC model of some mechanisms of a known graph."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import xarray as xr
from pymc.exceptions import SamplingError

from pplci.bayes.discrete_step import RowwiseMetropolis
from pplci.compiler.layout import Layout
from pplci.compiler.pymc_model import STANDARDIZED_SUFFIX, CompiledModel, Purpose
from pplci.errors import OptionError, PplciError, UnsolvedError, suggest_name
from pplci.progress import count_steps

_OWN_OPTIONS = ("model", "alpha", "contrast", "scale", "sampler")
_STEP_OPTIONS = ("target_accept", "max_treedepth", "early_max_treedepth")
_RESERVED_OPTIONS = ("model", "var_names", "return_inferencedata", "trace", "step", "kwargs")
"""The model is compiled here, and the result needs every variable."""
_PYMC_ONLY_OPTIONS = ("init", "callback", "early_max_treedepth")


def check_sample_options(options: Mapping[str, Any]) -> None:
    """Raise `OptionError` unless each of `options` can be passed to `pm.sample`."""
    names = [
        name
        for name in (*inspect.signature(pm.sample).parameters, *_STEP_OPTIONS, "nuts")
        if name not in _RESERVED_OPTIONS
    ]
    for name in options:
        if name not in names:
            raise OptionError(f"posterior has no option {name!r}. {suggest_name(name, [*_OWN_OPTIONS, *names])}")
    if (backend := options.get("nuts_sampler")) in ("nutpie", "numpyro", "blackjax") and not find_spec(backend):
        raise PplciError(f"nuts_sampler={backend!r} needs the package {backend}, which is not installed.")


@pytensor.config.change_flags(floatX="float64")
def run_nuts(layout: Layout, mechanisms: Sequence[int], options: Mapping[str, Any]) -> dict[str, xr.Dataset]:
    """Return ArviZ's groups. `options` are those of `pm.sample`, with at least `draws`, `chains` and `tune`."""
    logging.getLogger(__name__).info("compiling the model and sampling it with NUTS; the first time takes longest.")
    # The step for discrete values needs each row's density in the unobserved values themselves.
    has_discrete = any(node.family.discrete and node.name in layout.missing for node in layout.nodes)
    compiled = CompiledModel(layout, Purpose.SAMPLING if has_discrete else Purpose.NUTS, mechanisms)
    settings = _select_defaults(compiled, mechanisms, options) | dict(options)
    # Only PyMC's own sampler takes the step's options at the top level.
    step_options = {name: settings.pop(name) for name in _STEP_OPTIONS if name in settings}
    settings["nuts"] = step_options | dict(options.get("nuts") or {})
    settings["initvals"] = compiled.parameters.initial_values | dict(options.get("initvals") or {})
    if discrete := compiled.model.discrete_value_vars:
        settings["step"] = RowwiseMetropolis(discrete, compiled, model=compiled.model)
    is_monitored = settings["nuts_sampler"] == "pymc" and settings["cores"] == 1 and "callback" not in settings
    monitor = (
        _monitor_sampling(settings["tune"] + settings["draws"], settings["chains"]) if is_monitored else nullcontext()
    )
    # Overflow in a rejected proposal is expected. Divergences are reported with the result.
    try:
        with monitor as callback, np.errstate(all="ignore"):
            idata = pm.sample(model=compiled.model, **{"callback": callback} | settings)
    except SamplingError as error:
        raise UnsolvedError(
            "NUTS found no initial point with a finite log-likelihood. Check each formula's domain, and give its "
            "parameters a start and bounds with Parameter."
        ) from error
    groups = {name: group.to_dataset() for name, group in idata.children.items() if not name.endswith("_data")}
    if (groups["posterior"].sizes["chain"], groups["posterior"].sizes["draw"]) != (
        settings["chains"],
        settings["draws"],
    ):
        raise KeyboardInterrupt  # After Ctrl-C, a sampler returns the draws that it has.
    auxiliary = [name for name in groups["posterior"].data_vars if str(name).endswith(STANDARDIZED_SUFFIX)]
    return groups | {"posterior": groups["posterior"].drop_vars(auxiliary)}


def _select_defaults(compiled: CompiledModel, mechanisms: Sequence[int], options: Mapping[str, Any]) -> dict[str, Any]:
    layout = compiled.layout
    nodes = [layout.nodes[mechanism] for mechanism in mechanisms]
    # A nonlinear predictor's parameters are not decorrelated: jitter could leave their mode.
    is_nonlinear = not all(node.predictors[0].is_regression for node in nodes)
    # Hierarchical and correlated parameters need smaller steps too.
    is_curved = is_nonlinear or layout.correlated_errors or layout.factors or any(node.group_terms for node in nodes)
    defaults: dict[str, Any] = {"compute_convergence_checks": False, "quiet": not options.get("progressbar")}
    defaults["target_accept"] = 0.9 if is_curved else 0.8
    can_use_nutpie = not (
        layout.correlated_errors or compiled.model.discrete_value_vars or options.keys() & _PYMC_ONLY_OPTIONS
    )
    backend = options.get("nuts_sampler") or ("nutpie" if can_use_nutpie and find_spec("nutpie") else "pymc")
    defaults["nuts_sampler"] = backend
    if "backend" not in options and backend in ("pymc", "nutpie"):
        has_jitter = backend == "pymc" or not is_nonlinear
        defaults["compile_kwargs"] = {"mode": "NUMBA"} | ({} if has_jitter else {"jitter_rvs": set()})
    if backend != "pymc":
        return defaults
    init = "adapt_diag" if is_nonlinear else "jitter+adapt_diag"
    # A weight and a coupling can be strongly correlated, which needs a dense mass matrix.
    return defaults | {"cores": 1, "init": "jitter+adapt_full" if layout.correlated_errors else init}


class _ChainInterruptedError(Exception):
    """Unlike `KeyboardInterrupt`, PyMC does not catch this."""


@contextmanager
def _monitor_sampling(steps_per_chain: int, chain_count: int) -> Iterator[Callable[..., None]]:
    """Yield a callback that reports progress. On Ctrl-C PyMC ends only the current chain, and this ends them all."""
    step_count = 0
    with count_steps("Sampling", chain_count * steps_per_chain) as advance_progress:

        def record_step(trace: Any, draw: Any) -> None:
            nonlocal step_count
            if step_count != draw.chain * steps_per_chain + draw.draw_idx:
                raise _ChainInterruptedError
            step_count += 1
            advance_progress()

        try:
            yield record_step
        except _ChainInterruptedError:
            raise KeyboardInterrupt from None
        except ValueError as error:
            # PyMC raises this if it is interrupted before any chain has finished tuning.
            if "Not enough samples" not in str(error):
                raise
    if step_count < chain_count * steps_per_chain:
        raise KeyboardInterrupt
