"""What is reported of posterior draws: credible sets, diagnostics, leave-one-out comparisons and NetCDF files."""

import io
import warnings
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from pplci.arrays import Floats
from pplci.errors import PplciError
from pplci.files import FilePath, require_netcdf_suffix, write_atomically
from pplci.value_set import ValueSet

if TYPE_CHECKING:
    import xarray as xr

_BIN_COUNT = 2048
_TRIMMED_FRACTION = 0.0005
"""The fraction of draws in each tail that may lie outside the grid, so that outliers cannot make it coarse."""
_NORMAL_IQR = 1.34
"""The interquartile range of the standard normal distribution."""
_MAX_RELIABLE_PARETO_K = 0.7
"""The usual limit, above which importance sampling is unreliable for an observation."""


class DensityEstimate(NamedTuple):
    grid: Floats
    densities: Floats


def estimate_density(draws: Floats) -> DensityEstimate:
    """Return a Gaussian kernel density estimate with Silverman's bandwidth."""
    from scipy.ndimage import gaussian_filter1d

    low, high = np.quantile(draws, [_TRIMMED_FRACTION, 1 - _TRIMMED_FRACTION])
    first_quartile, third_quartile = np.quantile(draws, [0.25, 0.75])
    # If the draws are constant, any positive scale serves.
    scale = min(draws.std(), (third_quartile - first_quartile) / _NORMAL_IQR) or abs(first_quartile) or 1.0
    bandwidth = 0.9 * scale * len(draws) ** -0.2
    counts, edges = np.histogram(draws, _BIN_COUNT, (low - 3 * bandwidth, high + 3 * bandwidth))
    bin_width = edges[1] - edges[0]
    densities = gaussian_filter1d(counts / (len(draws) * bin_width), bandwidth / bin_width, mode="constant")
    return DensityEstimate(edges[:-1] + bin_width / 2, densities)


def compute_credible_set(continuous_draws: Floats, probability_zero: float, alpha: float) -> ValueSet:
    """Return the highest-density set of probability 1 - `alpha`, for a posterior with a point mass at zero.

    The set includes the point mass if that exceeds `alpha` / 2.
    """
    includes_zero = probability_zero > alpha / 2
    remaining_probability = 1 - alpha - (probability_zero if includes_zero else 0.0)
    if remaining_probability <= 0 or not continuous_draws.size:
        return ValueSet([], includes_zero)
    draws = np.sort(continuous_draws)
    grid, grid_densities = estimate_density(draws)
    draw_densities = np.interp(draws, grid, grid_densities, left=0.0, right=0.0)
    excluded_fraction = max(1 - remaining_probability / (1 - probability_zero), 0.0)
    threshold = np.quantile(draw_densities, excluded_fraction, method="lower")
    included = draws[draw_densities >= threshold]
    # Two included draws are in different intervals if the density falls below the threshold between them.
    excluded_bins_before = np.concatenate(([0], (grid_densities < threshold).cumsum()))[grid.searchsorted(included)]
    runs = np.split(included, np.flatnonzero(np.diff(excluded_bins_before)) + 1)
    return ValueSet([(float(run[0]), float(run[-1])) for run in runs], includes_zero)


def _split_into_scalars(draws: "xr.Dataset") -> dict[str, Floats]:
    """Return, by label, each scalar's draws as `(chain, draw)`. A variable has at most one further dimension."""
    scalars = {}
    for name, variable in draws.data_vars.items():
        ordered = variable.transpose("chain", "draw", ...)
        if ordered.ndim == 2:
            scalars[str(name)] = ordered.values
            continue
        for index, label in enumerate(ordered[ordered.dims[2]].values):
            scalars[f"{name}[{label}]"] = ordered.values[:, :, index]
    return scalars


def summarize_draws(draws: "xr.Dataset", alpha: float) -> pd.DataFrame:
    """Return a row for each scalar in `draws`: moments, the `1 - alpha` HDI and convergence diagnostics."""
    import arviz as az
    import xarray as xr

    scalars = _split_into_scalars(draws)
    stacked = xr.Dataset({"all": (("chain", "draw", "scalar"), np.stack(list(scalars.values()), axis=-1))})
    # A constant scalar, such as an effect that the graph sets to 0, has undefined diagnostics.
    with np.errstate(divide="ignore", invalid="ignore"):
        low, high = az.hdi(stacked, 1 - alpha)["all"].transpose("scalar", ...).values.T
        columns = {
            "mean": stacked["all"].mean(("chain", "draw")).values,
            "sd": stacked["all"].std(("chain", "draw"), ddof=1).values,
            "hdi_low": low,
            "hdi_high": high,
            "mcse_mean": az.mcse(stacked)["all"].values,
            "ess_bulk": az.ess(stacked)["all"].values,
            "ess_tail": az.ess(stacked, method="tail", prob=(0.05, 0.95))["all"].values,
            "r_hat": az.rhat(stacked)["all"].values if stacked.sizes["chain"] > 1 else np.nan,
        }
    return pd.DataFrame(columns, index=list(scalars))


def compute_pointwise_loo(idata: "xr.DataTree") -> Any:
    """Return ArviZ's PSIS-LOO result for the variable `rows`, by observation. The draws count as independent."""
    import arviz as az

    with warnings.catch_warnings():
        # `compare_loo` reports the count of such observations.
        warnings.filterwarnings("ignore", "Estimated shape parameter of Pareto", UserWarning)
        return az.loo(idata, pointwise=True, var_name="rows", reff=1.0)


def compare_loo(results: Mapping[str, Any]) -> pd.DataFrame:
    """Compare results of `compute_pointwise_loo`, best first.

    Both standard errors divide the variance by n. `arviz.compare` is not used, as its divisors vary by release.
    """
    pointwise = pd.DataFrame({name: result.elpd_i.values for name, result in results.items()})  # (observation, model)
    elpd = pointwise.sum()
    differences = pointwise.rsub(pointwise[elpd.idxmax()], axis=0)
    columns = {
        "elpd": elpd,
        "se": pointwise.std(ddof=0) * len(pointwise) ** 0.5,
        "difference": differences.sum(),
        "difference_se": differences.std(ddof=0) * len(pointwise) ** 0.5,
        "unreliable_rows": [int((result.pareto_k > _MAX_RELIABLE_PARETO_K).sum()) for result in results.values()],
    }
    return pd.DataFrame(columns).sort_values("elpd", ascending=False, kind="stable")


def require_netcdf_output(path: FilePath) -> None:
    """`path` must not have the suffix of another format, and the NetCDF libraries must be installed."""
    require_netcdf_suffix(path)
    if not (find_spec("h5py") and find_spec("h5netcdf")):
        raise PplciError(
            f"Cannot write {path}: NetCDF needs h5py and h5netcdf, which are not installed. h5py has no build for "
            "Python 3.15, so install pplci on Python 3.14."
        )


def write_netcdf(idata: "xr.DataTree", path: FilePath, inputs: Iterable[FilePath]) -> None:
    """Write `idata` atomically to `path`, which must be none of `inputs`."""
    require_netcdf_output(path)
    # HDF5 can crash when a write fails, so it writes only to memory.
    content = io.BytesIO()
    idata.to_netcdf(content, engine="h5netcdf")
    with write_atomically(path, inputs) as temporary_path:
        temporary_path.write_bytes(content.getvalue())
