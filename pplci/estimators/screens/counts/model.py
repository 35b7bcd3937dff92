"""Fit the count model to a screen's controls once, and compare any number of arms with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy import sparse
from scipy.special import ndtri, stdtr

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.data.storage import Chunk, is_sparse
from pplci.estimators.estimate import MIN_PVALUE
from pplci.estimators.screens.arms import MIN_PARTNER_SCORE, UNMEASURED, Arms
from pplci.estimators.screens.counts.comparison import ArmComparison
from pplci.estimators.screens.counts.design import CountDesign
from pplci.estimators.screens.counts.fold_changes import FoldChanges
from pplci.estimators.screens.counts.library import Library
from pplci.estimators.screens.counts.regression import GeneFits, fit_genes
from pplci.estimators.screens.layout import partition_causes, run_in_threads
from pplci.estimators.screens.replicates import ReplicateVariance, compute_concentration, split_by_cluster
from pplci.parallel import map_with_single_blas_thread
from pplci.structure.experiments import MIN_ARM_SIZE

_MAX_FITTED_ROWS, _FITTED_ROWS_PER_TREATED_ROW = 20_000, 20
"""Controls beyond both of these are not used, which adds at most 5% to the variance of a typical target."""
_MAX_TILE_ELEMENTS = 500_000
"""Controls times genes that are fitted at once."""
_BATCH_COUNT, _BATCH_BYTES = 8, (1e8, 4e8)
"""The treated rows are gathered in this many passes, within these limits on the size of each."""
_MAX_PARTNER_LOG_RATIO = 4.0


@dataclass(frozen=True, eq=False)
class CountModel:
    """A *column* is an index into `variables`."""

    arms: Arms
    """Those of all the screen's targets, so that no result depends on which were asked for."""
    library: Library
    design: CountDesign
    variables: Ints
    """The genes that were fitted, ascending."""
    fitted_rows: Ints
    genes: GeneFits
    target_effects: sparse.csr_array | None = None
    """`(target, column)`: log fold changes that enter each cell's offset, if cells have several targets."""
    replicate_variance: ReplicateVariance | None = None

    @cached_property
    def _reference_columns(self) -> Ints:
        return self.variables.searchsorted(self.library.reference_genes)

    @cached_property
    def _reference_correlations(self) -> Floats:
        """`(column, reference gene)`: between the controls' residuals."""
        return self.genes.directions @ self.genes.directions[self._reference_columns].T

    def select_comparable_rows(self, treated_rows: Sequence[Ints]) -> list[Ints]:
        return [rows[self.design.is_comparable[rows]] for rows in treated_rows]

    def estimate(self, arms: Arms, outcomes: Ints, is_requested: Mask | None = None) -> tuple[FoldChanges, Floats]:
        """The fold changes, `(cause, outcome and then the cause)`, and the common factors, `(cause, 2)`.

        Each factor comes with the variance of its logarithm. The treated rows must be comparable. Pairs outside
        `is_requested`, `(cause, outcome)`, stay unidentified.
        """
        output, factors = FoldChanges.allocate((len(arms.causes), len(outcomes) + 1)), np.ones((len(arms.causes), 2))
        treated_rows = arms.treated_rows
        outcome_columns = self.variables.searchsorted(outcomes)
        cause_columns = np.where(
            arms.cause_variables == UNMEASURED, -1, self.variables.searchsorted(arms.cause_variables)
        )
        small_sample_factor = 1 + 3 / max(len(self.fitted_rows) - self.design.terms.shape[1] - 2, 1)

        def estimate_arm(cause: int, counts: Floats) -> None:
            responses = np.arange(len(outcomes)) if is_requested is None else np.flatnonzero(is_requested[cause])
            requested = outcome_columns[responses]
            if cause_columns[cause] >= 0:
                responses, requested = np.append(responses, -1), np.append(requested, cause_columns[cause])
            is_tested = np.zeros(len(self.variables), bool)
            is_tested[requested] = True
            is_used = is_tested.copy()
            is_used[self._reference_columns] = True
            columns, rows = np.flatnonzero(is_used), treated_rows[cause]
            comparison, factors[cause] = self._compare(counts, rows, columns, arms.causes[cause])
            extra_variance, df = self._compute_replicate_variance(rows, columns)
            (linear, quadratic), ratio = comparison.variance_coefficients, comparison.ratio
            scores = comparison.compute_scores(extra_variance, is_tested[columns])
            if self.replicate_variance:
                # Satterthwaite's degrees of freedom.
                fraction = extra_variance / (linear + quadratic + comparison.baseline_variance + extra_variance)
                tail = stdtr(df / np.maximum(fraction, 1e-4) ** 2, -np.abs(scores))
                scores = np.nan_to_num(-np.sign(scores) * ndtri(np.maximum(tail, MIN_PVALUE)))
            heterogeneity = np.fmax(
                comparison.compute_empirical_variance() / (linear * ratio + quadratic * ratio**2), 1
            )
            baseline_variance = comparison.baseline_variance * small_sample_factor + extra_variance * (1 + 3 / df)
            linear, quadratic = np.array((linear, quadratic)) * heterogeneity * small_sample_factor
            linear = np.nan_to_num(linear + baseline_variance * ratio, nan=np.inf, posinf=np.inf)
            fields = ratio, linear, quadratic, scores, comparison.baseline, baseline_variance
            positions = columns.searchsorted(requested)
            for target, values in zip(output, fields, strict=False):
                target[cause, responses] = values[positions]

        self._map_arms(estimate_arm, treated_rows, "Comparing with the controls")
        if is_requested is None:
            directions = self.genes.directions
            output.correlation[:, :-1] = directions[cause_columns] @ directions[outcome_columns].T
        return output, factors

    def _map_arms(self, function: Callable[[int, Floats], None], treated_rows: Sequence[Ints], label: str) -> None:
        """Call `function` with the index and the counts, `(row, column)`, of each arm that can be compared."""
        data, sizes = self.arms.data, np.array([len(rows) for rows in treated_rows], int)
        causes = np.flatnonzero((sizes >= MIN_ARM_SIZE) & (sizes <= len(data) - MIN_ARM_SIZE))
        row_bytes = max(data.matrix.bytes_per_row, 1) * len(self.variables) / len(data.variables)
        max_rows = np.clip(row_bytes * len(data) / _BATCH_COUNT, *_BATCH_BYTES) / row_bytes

        def call_function(stored: Chunk, rows: Ints, cause: int) -> None:
            with np.errstate(divide="ignore", invalid="ignore"):
                function(cause, _to_single_precision(stored[rows.searchsorted(treated_rows[cause])]))

        for batch in partition_causes(causes, sizes[causes], max_rows):
            rows = np.unique(np.concatenate([treated_rows[cause] for cause in batch]))
            run_in_threads(partial(call_function, data.matrix.take(rows, self.variables), rows), batch.tolist(), label)

    def _compare(
        self, counts: Floats, rows: Ints, columns: Ints, cause: str
    ) -> tuple[ArmComparison, tuple[float, float]]:
        """The comparison of `rows` in these `columns`, and the result of `remove_common_factor`."""
        selection = slice(None) if len(columns) == len(self.variables) else columns
        offset, own_effect = None, np.zeros(len(columns))
        if self.target_effects is not None:
            membership = self.arms.membership[rows]
            offset = (membership @ self.target_effects).toarray()[:, selection]
            # A pseudo-target has the name of a target that its rows lack.
            if membership[:, [target := self.arms.causes.index(cause)]].nnz == len(rows):
                own_effect = self.target_effects[[target]].toarray()[0, selection]
        comparison = ArmComparison(counts[:, selection], self.genes.select(selection), self.design, rows, offset)
        if (is_fitted := self._is_fitted[rows]).any():
            comparison.exclude_from_fit(is_fitted)
        else:
            comparison.correct_plug_in_bias()
        comparison.rescale(np.exp(-own_effect))
        if not self.library.is_row_sum:
            return comparison, (1.0, np.inf)
        reference = columns.searchsorted(self._reference_columns)
        return comparison, comparison.remove_common_factor(reference, self._reference_correlations[selection])

    @cached_property
    def _is_fitted(self) -> Mask:
        """`(row,)`."""
        return np.bincount(self.fitted_rows, minlength=len(self.design.offset)) > 0

    def _compute_replicate_variance(self, rows: Ints, columns: Ints) -> tuple[Floats | float, float]:
        """`(column,)`: what the clusters add to the variance of a log fold change, and its degrees of freedom."""
        clusters = self.arms.data.clusters
        if self.replicate_variance is None or clusters is None:
            return 0.0, np.inf
        concentration = compute_concentration(clusters[rows])
        if not self.arms.is_within_clusters:
            concentration += compute_concentration(clusters[self.fitted_rows])
        return self.replicate_variance.variance[columns] * concentration, self.replicate_variance.df

    def estimate_target_effects(self) -> sparse.csr_array:
        """`(target, column)`: the log fold changes that are clear, and otherwise 0."""
        treated_rows, columns = self.select_comparable_rows(self.arms.treated_rows), np.arange(len(self.variables))
        effects = [sparse.csr_array((1, len(columns)), dtype=np.float32)] * len(treated_rows)

        def estimate_arm(cause: int, counts: Floats) -> None:
            comparison, (factor, _) = self._compare(counts, treated_rows[cause], columns, self.arms.causes[cause])
            is_clear = np.abs(comparison.compute_scores(0.0, columns >= 0)) > MIN_PARTNER_SCORE
            log_ratios = np.log(comparison.ratio * np.where(is_clear, factor, 1.0))
            log_ratios = np.where(is_clear, log_ratios, 0).clip(-_MAX_PARTNER_LOG_RATIO, _MAX_PARTNER_LOG_RATIO)
            effects[cause] = sparse.csr_array(log_ratios[None], dtype=np.float32)

        self._map_arms(estimate_arm, treated_rows, "Finding the strong effects")
        return sparse.vstack(effects, "csr")

    def estimate_replicate_variance(self) -> ReplicateVariance:
        """From the spread of each arm's fold changes over its clusters."""
        arms, columns = self.arms, np.arange(len(self.variables))
        groups = [*self.select_comparable_rows(arms.treated_rows)]
        # Within clusters, the controls' variation is part of each fold change.
        if not arms.is_within_clusters:
            groups.append(self.fitted_rows)
        units, unit_groups = split_by_cluster(groups, arms.data.clusters)
        ratios, linear, quadratic = np.zeros((3, len(units), len(columns)))

        def estimate_unit(unit: int, counts: Floats) -> None:
            if unit_groups[unit] < len(arms.causes):
                comparison, _ = self._compare(counts, units[unit], columns, arms.causes[unit_groups[unit]])
            else:
                comparison = ArmComparison(counts, self.genes, self.design, units[unit], None)
            ratios[unit], (linear[unit], quadratic[unit]) = comparison.ratio, comparison.variance_coefficients
            quadratic[unit] += comparison.baseline_variance if arms.is_within_clusters else 0.0

        self._map_arms(estimate_unit, units, "Comparing the clusters")
        with np.errstate(divide="ignore", invalid="ignore"):
            for group in np.unique(unit_groups):
                members = unit_groups == group
                weights = 1 / (linear[members] + quadratic[members])
                pooled = (weights * ratios[members]).sum(axis=0) / weights.sum(axis=0)
                ratios[members] /= pooled
                linear[members] /= pooled
        scale = np.ones(len(columns))
        return ReplicateVariance.from_units(ratios, linear + quadratic, unit_groups, scale, self._reference_columns)


def fit_count_model(arms: Arms, outcomes: Ints, library: Library) -> CountModel:
    """Fit the `outcomes`, the measured causes of `arms` and the reference genes."""
    causes, all_arms = arms.cause_variables, arms.include_all_targets()
    variables = np.unique(np.concatenate((outcomes, causes[causes != UNMEASURED], library.reference_genes)))
    rows, max_rows = arms.control_rows, _FITTED_ROWS_PER_TREATED_ROW * int(np.median(all_arms.treated_counts))
    if len(rows) > (max_rows := max(max_rows, _MAX_FITTED_ROWS)):
        rows = np.sort(np.random.default_rng(0).choice(rows, max_rows, replace=False))
    design = CountDesign.from_covariates(arms.covariates, library.sizes, rows)
    stored = arms.data.matrix.take(rows, variables)
    stored = stored.tocsc() if is_sparse(stored) else stored

    def fit_all_genes(target_effects: sparse.csr_array | None) -> GeneFits:
        membership = None if target_effects is None else all_arms.membership[rows]

        def fit_tile(tile: slice) -> GeneFits:
            offset = None if target_effects is None else (membership @ target_effects[:, tile]).toarray()
            return fit_genes(_to_single_precision(stored[:, tile]), design, rows, offset)

        tiles = split_into_slices(len(variables), max(_MAX_TILE_ELEMENTS // len(rows), 16))
        return GeneFits._make(map(np.concatenate, zip(*map_with_single_blas_thread(fit_tile, tiles), strict=True)))

    model = CountModel(all_arms, library, design, variables, rows, fit_all_genes(None))
    if arms.has_many_targets:
        target_effects = model.estimate_target_effects()
        model = replace(model, genes=fit_all_genes(target_effects), target_effects=target_effects)
    if arms.data.clusters is not None:
        model = replace(model, replicate_variance=model.estimate_replicate_variance())
    return model


def _to_single_precision(chunk: Chunk) -> Floats:
    return np.ascontiguousarray(chunk.toarray() if is_sparse(chunk) else chunk, np.float32)
