"""The empirical distribution of a regression's residuals: draws from donors with a similar mean, and a density."""

from functools import cached_property

import numpy as np

from pplci.arrays import Floats, Ints

_MIN_DONOR_COUNT = 50
_GRID = np.linspace(-12, 12, 801)
"""In standard deviations."""


class ResidualDistribution:
    """`means` and `residuals` are `(donor,)`: the fitted values, and the residuals divided by their relative scale."""

    def __init__(self, means: Floats, residuals: Floats) -> None:
        self._means, self._residuals = means, residuals
        self.variance = residuals @ residuals / len(residuals) + 1e-16

    def draw_residuals(self, means: Floats, count: int, rng: np.random.Generator) -> tuple[Ints, Floats]:
        """Donor indices and their residuals, both `(row, count)`, for rows with these `means`.

        The donors are a window of a bootstrap sample, sorted by fitted value. A window's mean residual is noise if the
        regression is correct, and otherwise corrects it, as for a count. Only its excess over noise is kept.
        """
        donor_count = len(self._means)
        width = min(donor_count, max(_MIN_DONOR_COUNT, int(4 * np.sqrt(donor_count))))
        order = np.argsort(self._means)
        blocks = self._residuals[order[: donor_count // width * width]].reshape(-1, width)
        statistic = width * (blocks.mean(axis=1) ** 2 / (blocks.var(axis=1) + 0.1 * self.variance)).sum()
        noise_fraction = min(1.0, (len(blocks) + 3 * np.sqrt(2 * len(blocks))) / (statistic + 1e-16))

        donors = order.repeat(np.bincount(rng.integers(donor_count, size=donor_count), minlength=donor_count))
        starts = (np.searchsorted(self._means[donors], means) - width // 2).clip(0, donor_count - width)
        sums = np.append(0.0, np.cumsum(self._residuals[donors]))
        window_means = (sums[starts + width] - sums[starts]) / width
        drawn = donors[starts[:, None] + rng.integers(width, size=(len(means), count))]
        return drawn, self._residuals[drawn] - noise_fraction * window_means[:, None]

    @cached_property
    def _log_density_table(self) -> Floats:
        """On `_GRID`: a kernel estimate, mixed with a t distribution of equal kurtosis, which supplies the tails."""
        scores = self._residuals / np.sqrt(self.variance)
        df = 4 + 6 / max(np.mean(np.square(scores**2)) - 3, 0.2)
        student = (1 + _GRID**2 / (df - 2)) ** (-(df + 1) / 2)
        bandwidth = len(scores) ** -0.2
        # Shrinking the scores offsets the variance that the kernel adds.
        counts = np.bincount(_find_grid_indices(scores * np.sqrt(1 - bandwidth**2)), minlength=len(_GRID))
        kernel = np.exp(-((_GRID[np.abs(_GRID) < 5 * bandwidth] / bandwidth) ** 2) / 2)
        smoothed = np.convolve(counts, kernel, "same")
        return np.log(smoothed / smoothed.sum() + 3 / np.sqrt(len(scores)) * student / student.sum())

    def compute_log_density(self, residuals: Floats) -> Floats:
        """Up to a constant. Beyond the grid it decreases linearly."""
        scores = residuals / np.sqrt(self.variance)
        return self._log_density_table[_find_grid_indices(scores)] - np.maximum(np.abs(scores) - _GRID[-1], 0)


def _find_grid_indices(scores: Floats) -> Ints:
    return ((scores - _GRID[0]) / (_GRID[1] - _GRID[0]) + 0.5).clip(0, len(_GRID) - 1).astype(np.intp)
