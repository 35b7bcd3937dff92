"""The one view of the data: `Sample` gives out observations and sufficient statistics.

Whatever is known of each row reaches an estimator as a field of `Observations`, and a likelihood through
`Sample.summary`. Sample sizes come from `Sample.counts`, and residual degrees of freedom from
`SufficientStatistics.pool`.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from pplci.arrays import Floats, Ints, Mask
from pplci.data import subsampling
from pplci.data.context import Context, convert_dates_to_days
from pplci.data.covariate_regression import CovariateRegression, Strata
from pplci.data.covariates import CovariateMatrix, Covariates, select_codes
from pplci.data.dependence import (
    DesignEffect,
    assign_time_blocks,
    estimate_design_effect,
    estimate_imputation_inflation,
)
from pplci.data.regime import Regime
from pplci.data.statistics import SufficientStatistics, compute_statistics, compute_weighted_statistics
from pplci.data.storage import Block, Blocks, ChunkedMatrix, WideStorage, concatenate_blocks
from pplci.data.subsampling import Subsample, Subsampler, compute_sampling_rates
from pplci.errors import BudgetError
from pplci.numerics.grouping import demean_by_group
from pplci.numerics.least_squares import OrthonormalBasis
from pplci.parallel import map_in_threads
from pplci.progress import track_progress

MAX_VARIABLES = 500
"""The limit for sufficient statistics, whose size is quadratic in the number of variables."""


class Observations(NamedTuple):
    """Some rows of a sample, with everything that a regression on them needs."""

    values: Floats
    """`(replicate, variable, row)`."""
    codes: Ints
    """`(row,)`: the index of each row's regime."""
    covariates: CovariateMatrix
    """It may be the sample's own, so it must not be modified."""
    clusters: Ints | None
    """`(row,)`: cluster or time block codes, from 0 without gaps. None if the observations are independent."""
    weights: Floats | None = None
    """`(row,)`: positive sampling weights, in any unit. None if they are all equal."""
    times: Floats | None = None
    """`(row,)`: the declared time, with dates as days."""

    def select(self, row_mask: Mask, variables: Ints | None = None, replicates: Ints | None = None) -> Observations:
        """Select rows, and variables and replicates by index (default: all). `values` is a new C-ordered array."""
        replicate_count, variable_count, _ = self.values.shape
        variables = np.arange(variable_count) if variables is None else np.asarray(variables, int)
        replicates = np.arange(replicate_count) if replicates is None else replicates
        if row_mask.all():
            return self._replace(values=np.ascontiguousarray(self.values[replicates[:, None], variables]))
        row_indices = np.flatnonzero(row_mask)
        # The selection that copies less comes first.
        if len(row_indices) * replicate_count * variable_count < len(row_mask) * len(replicates) * len(variables):
            values = np.ascontiguousarray(self.values.take(row_indices, axis=2)[replicates[:, None], variables])
        else:
            values = self.values[replicates[:, None], variables].take(row_indices, axis=2)
        covariates, clusters = self.covariates.select_rows(row_indices), select_codes(self.clusters, row_indices)
        weights, times = (None if each is None else each[row_indices] for each in (self.weights, self.times))
        return Observations(values, self.codes[row_indices], covariates, clusters, weights, times)


class Sample:
    """Values, with each row's regime, covariates, cluster and weight. What derives from them is computed on first use.

    `Dataset` is the subclass that reads and validates a user's table.
    """

    wide: WideStorage | None = None
    """The rows of a screen, which has too many variables for a `summary`."""

    def __init__(
        self,
        variables: tuple[str, ...],
        regimes: tuple[Regime, ...],
        blocks: Blocks,
        context: Context | None = None,
        *,
        summary: SufficientStatistics | None = None,
        subsample: Subsample | None = None,
        wide: WideStorage | None = None,
    ) -> None:
        """`summary` and `subsample` save a pass over the rows if they are known. `summary` ignores covariates.

        With sampling weights, `summary` must be weighted.
        """
        self.variables = variables
        self.regimes = regimes
        self.context = context or Context()
        self.wide = wide
        self._blocks = blocks
        if summary is not None:
            self.counts, self.shift = summary.counts, summary.shift
            self.summary = self._attach_covariates(summary)
        if subsample is not None:
            self.sample = subsample

    # Stored values

    def blocks(self) -> Iterator[Block]:
        """Start a pass over the rows, which may read the files again.

        Returns
        -------
        iterator
            Blocks of rows, each with `values` (replicate, variable, row) and regime `codes` (row,).

        Raises
        ------
        DataError
            During the pass, if a streamed file has changed since it was read.
        """
        return self._blocks() if callable(self._blocks) else iter(self._blocks)

    @cached_property
    def rows(self) -> Block:
        """All rows in memory, as `values` (replicate, variable, row) and regime `codes` (row,)."""
        return concatenate_blocks(list(self.blocks()))

    @cached_property
    def matrix(self) -> ChunkedMatrix:
        """(row, variable): the first replicate's values, in the layout that screens use."""
        return self.wide.matrix if self.wide else ChunkedMatrix(self._iterate_chunks, 8 * len(self.variables))

    def _iterate_chunks(self) -> Iterator[Floats]:
        return (np.ascontiguousarray(block.values[0].T) for block in self.blocks())

    @cached_property
    def shift(self) -> Floats:
        """(replicate, variable): the centering offset, an approximate mean that prevents a loss of digits."""
        return next(self.blocks()).values.mean(axis=2)

    @property
    def replicates(self) -> int:
        """The number of simulated copies of the design; 1 for a table."""
        return 1 if self.wide else len(self.shift)

    @property
    def labels(self) -> dict[str, tuple[str, ...]]:
        """The labels of 0 and of 1, for each variable that was a column of two labels."""
        return self.context.labels

    @cached_property
    def binary(self) -> tuple[str, ...]:
        """The variables that hold only 0 and 1, with labels or without."""
        factors = self.summary.factors[0]
        # A binary column's sum of squares equals its sum. Only such columns need a pass over the rows.
        columns = factors[:, 1:] + self.shift[0, :, None] * factors[:, :1]
        squares, sums = (columns**2).sum(axis=(0, 2)), (columns * factors[:, :1]).sum(axis=(0, 2))
        is_binary = np.isclose(squares, sums, rtol=1e-9, atol=0)
        for block in self.blocks() if is_binary.any() else ():
            is_binary[is_binary] = np.isin(block.values[0, is_binary], (0, 1)).all(axis=1)
        return tuple(name for name, flag in zip(self.variables, is_binary, strict=True) if flag)

    @property
    def categories(self) -> dict[str, pd.Categorical]:
        """The columns of more than two labels. They are not variables, and need a role before an analysis."""
        return self.context.categories

    # Regimes

    @cached_property
    def codes(self) -> Ints:
        """(row,): the index of each row's regime."""
        return self.wide.codes if self.wide else np.concatenate([block.codes for block in self.blocks()])

    @cached_property
    def counts(self) -> Ints:
        """(regime,): the number of observations."""
        if self.wide:
            return np.bincount(self.codes, minlength=len(self.regimes))
        return np.sum([np.bincount(block.codes, minlength=len(self.regimes)) for block in self.blocks()], axis=0)

    @property
    def rows_by_regime(self) -> dict[str, int]:
        """The number of observations under each regime's name."""
        return {str(regime): int(count) for regime, count in zip(self.regimes, self.counts, strict=True)}

    def __len__(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def hard(self) -> Mask:
        """(regime, variable): the targets of hard interventions."""
        return np.array([[name in regime.targets for name in self.variables] for regime in self.regimes])

    @cached_property
    def soft(self) -> Mask:
        """(regime, variable): the targets of soft interventions."""
        return np.array([[name in regime.soft for name in self.variables] for regime in self.regimes])

    @cached_property
    def targeted(self) -> Mask:
        """(regime, variable): the targets of either kind."""
        return self.hard | self.soft

    @cached_property
    def targets(self) -> tuple[str, ...]:
        """The names of all intervention targets: in the order of the variables, and then those that are not columns."""
        targets = {name for regime in self.regimes for name in (*regime.targets, *regime.soft)}
        unmeasured = dict.fromkeys(name for regime in self.regimes for name in regime.unmeasured)
        return (*(name for name in (*self.variables, *self.categories) if name in targets), *unmeasured)

    # Covariates

    @property
    def covariates(self) -> Covariates | None:
        """The columns that are always adjusted for, if any, with their `names` and their `frame`."""
        return self.context.covariates

    @property
    def has_covariates(self) -> bool:
        """Whether any covariates are declared. Without them, faster specializations apply."""
        return self.context.covariates is not None

    @property
    def covariate_names(self) -> tuple[str, ...]:
        """The names of the covariates, if any."""
        return self.covariates.names if self.covariates else ()

    @property
    def covariate_matrix(self) -> CovariateMatrix:
        """The covariates as regressors. Without covariates it has no columns."""
        return self.covariates or CovariateMatrix.build_empty(len(self))

    # Weights and imputed values

    @property
    def weights_name(self) -> str | None:
        """The column of sampling weights, if any."""
        return self.context.weights.name if self.context.weights else None

    @cached_property
    def weights(self) -> Floats | None:
        """(row,): the sampling weights, scaled to a mean of 1, if any are declared."""
        return self.context.weights.values / self.context.weights.values.mean() if self.context.weights else None

    @property
    def frequency_name(self) -> str | None:
        """The column of frequency weights, if any. Each row of the table has been repeated that often."""
        return self.context.frequency_name

    @cached_property
    def imputed_names(self) -> tuple[str, ...]:
        """The variables, categories and covariates that have imputed cells."""
        imputed = self.context.imputed
        names = (*self.variables, *self.categories, *self.covariate_names) if imputed else ()
        return tuple(name for name in names if name in imputed and imputed[name].cell_indices.max() >= 0)

    @property
    def imputation_count(self) -> int:
        """The number of completed copies, of which the sample's own values are the first. 0 if nothing is imputed."""
        return len(self.context.imputed[self.imputed_names[0]].draws) if self.imputed_names else 0

    def _fill_values(self, copy_index: int) -> Floats:
        """(variable, row): the values in one completed copy."""
        columns = zip(self.variables, self.rows.values[0], strict=True)
        return np.array([self.context.fill_column(name, column, copy_index) for name, column in columns])

    # Dependence between observations

    @property
    def cluster_name(self) -> str | None:
        """The column whose equal values mark dependent rows, if any."""
        return self.context.cluster.name if self.context.cluster else None

    @cached_property
    def clusters(self) -> Ints | None:
        """(row,): each row's declared cluster, numbered from 0 without gaps."""
        return self.context.cluster.values.codes.astype(np.int64) if self.context.cluster else None

    @property
    def time_name(self) -> str | None:
        """The column that orders serially dependent rows, if any."""
        return self.context.time.name if self.context.time else None

    @cached_property
    def time_rank(self) -> Ints | None:
        """(row,): each row's rank in time, from 0 without gaps. Equal times share a rank."""
        return np.unique(self.context.time.values, return_inverse=True)[1] if self.context.time else None

    @property
    def has_dependent_rows(self) -> bool:
        """Whether a cluster or a time is declared."""
        return self.context.cluster is not None or self.context.time is not None

    @property
    def has_design_effect(self) -> bool:
        """Whether classical standard errors fail: for a cluster, a time, sampling weights or imputed values."""
        return self.has_dependent_rows or self.context.weights is not None or bool(self.imputed_names)

    @cached_property
    def effective_clusters(self) -> Ints | None:
        """(row,): the declared clusters, which allow for any order within them, or else blocks of time, if any."""
        if self.clusters is not None or self.time_rank is None:
            return self.clusters
        return assign_time_blocks(self._compute_residual_basis(), self.time_rank)

    @cached_property
    def design_effect(self) -> DesignEffect:
        """The correction of an unweighted test for `effective_clusters` and for imputed values."""
        effect = DesignEffect()
        if self.effective_clusters is not None:
            residuals = self._compute_residual_basis()
            effect = estimate_design_effect(residuals, self.effective_clusters, self.rows.codes, len(self.regimes))
        if not self.imputed_names:
            return effect
        is_imputed = np.array([self.context.imputed[name].cell_indices >= 0 for name in self.imputed_names])
        copies = map(self._fill_values, range(self.imputation_count))
        inflation = estimate_imputation_inflation(copies, is_imputed, self.rows.codes)
        return DesignEffect(effect.inflation * inflation, min(effect.df, len(self)))

    def _compute_residual_basis(self) -> Floats:
        """(direction, row): an orthonormal basis of the variables, with covariates and regime means partialled out."""
        values = self.rows.values[0] - self.shift[0, :, None]
        if self.has_covariates:
            values = self.covariate_matrix.build_basis().compute_residuals(values[None])[0]
        basis = OrthonormalBasis.from_terms(demean_by_group(values, self.rows.codes)[None])
        return basis.vectors[0, basis.norms[0] > 0]

    # Sufficient statistics

    @cached_property
    def summary(self) -> SufficientStatistics:
        """The sufficient statistics of each regime, weighted by `weights`. `pool` partials out the covariates."""
        check_variable_count(len(self.variables))
        if self.weights is None:
            statistics = compute_statistics(self.blocks(), self.shift, len(self.regimes))
        else:
            statistics = compute_weighted_statistics(self.rows, self.weights, self.shift, len(self.regimes))
        return self._attach_covariates(statistics)

    def _attach_covariates(self, statistics: SufficientStatistics) -> SufficientStatistics:
        return statistics.attach_strata(self.strata) if self.has_covariates else statistics

    @cached_property
    def strata(self) -> Strata:
        """The first replicate's statistics by regime and covariate level, from which covariates are partialled out."""
        values, covariates = self.rows.values[0] - self.shift[0, :, None], self.covariate_matrix
        return Strata(values, covariates.dense, covariates.absorbed, self.rows.codes, len(self.regimes), self.weights)

    def regress_on_covariates(self, regimes: Mask) -> CovariateRegression:
        """Prepare least squares on the intercept and any covariates, in a sample without `weights`.

        Parameters
        ----------
        regimes
            (regime,): True for the regimes whose observations are used.

        Returns
        -------
        CovariateRegression
            It gives the residuals and the coefficients of any response.
        """
        return CovariateRegression(self.strata, regimes)

    # Observations

    @cached_property
    def sample(self) -> Subsample:
        """A subsample of the first replicate, for the fits that need observations and would be slow on all."""
        subsampler, rates = Subsampler(self.variables), compute_sampling_rates(self.counts)
        hashed_blocks = map_in_threads(lambda block: (block, subsampler.compute_hashes(block.values[0])), self.blocks())
        for block, hashes in track_progress(hashed_blocks, "Sampling rows"):
            subsampler.add(block.values[0], block.codes, hashes, rates)
        return subsampler.get_subsample(rates)

    @property
    def _is_subsampled(self) -> bool:
        # Simulated replicates are in memory already, and must not share one choice of rows. Context columns are in
        # memory too, and are aligned with all the rows. Completed copies must have the same rows.
        return len(self) > subsampling.SUBSAMPLE_SIZE and self.replicates == 1 and not self.context.is_tied_to_rows

    @property
    def sampling_rates(self) -> Floats:
        """(regime,): the fraction of its observations that a subsample has. All are 1 unless the table is long."""
        return compute_sampling_rates(self.counts) if self._is_subsampled else np.ones(len(self.regimes))

    def get_stratified_subsample(self) -> Observations:
        """Get the observations of every regime, each at its own sampling rate.

        Returns
        -------
        Observations
            Their values are not centered, and must not be modified.
        """
        if self._is_subsampled:
            return _wrap_block(Block(self.sample.values[None], self.sample.codes))
        times = self.context.time and np.asarray(convert_dates_to_days(self.context.time.values), float)
        return Observations(*self.rows, self.covariate_matrix, self.effective_clusters, self.weights, times)

    def select_observations(
        self,
        regimes: Mask,
        variables: Ints | None = None,
        replicates: Ints | None = None,
        *,
        subsample: bool = False,
        center: bool = False,
    ) -> Observations:
        """Select observations, with their covariates, clusters and weights.

        Parameters
        ----------
        regimes
            (regime,): True for the regimes to select.
        variables, replicates
            Their indices. By default all are selected.
        subsample
            Whether a long table may give a uniform subsample, which has one sampling rate for all the `regimes`.
        center
            Whether to subtract `shift`.

        Returns
        -------
        Observations
            Their `values` are a copy.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> observations = data.select_observations(~data.targeted.any(axis=1), [data.index("dose")])
        >>> observations.values.shape, observations.covariates.dense.shape
        ((1, 1, 200), (0, 200))
        """
        rate = self.sampling_rates[regimes].min(initial=1.0)
        if rate == 1 or subsample:
            available = self.get_stratified_subsample()
            row_mask = regimes[available.codes]
            if rate < 1:
                row_mask &= self.sample.keys < rate
            observations = available.select(row_mask, variables, replicates)
        else:
            parts = (_wrap_block(block).select(regimes[block.codes], variables, replicates) for block in self.blocks())
            observations = _wrap_block(concatenate_blocks([Block(part.values, part.codes) for part in parts]))
        if center:
            shift = self.shift if replicates is None else self.shift[replicates]
            shift = shift if variables is None else shift[:, variables]
            np.subtract(observations.values, shift[:, :, None], out=observations.values)
        return observations


def _wrap_block(block: Block) -> Observations:
    """As independent observations without covariates."""
    return Observations(*block, CovariateMatrix.build_empty(len(block.codes)), None)


def check_variable_count(count: int) -> None:
    if count > MAX_VARIABLES:
        raise BudgetError(
            f"{count:,} variables are past the limit of {MAX_VARIABLES}. Select some with variables. For a screen, "
            "name the column of targets with intervention (--intervention)."
        )
