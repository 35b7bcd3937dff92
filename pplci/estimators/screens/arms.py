"""The treated and control observations of each cause of a screen, and one pair's observations as an ordinary table.

With nothing known about the graph, any further target may mediate the effect. So a cause's treated observations are
those that intervene on it alone, and the controls are those that intervene on nothing. Where most cells got several
targets at random, the treated observations are all that have the cause, and its controls are all that lack it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from pplci.arrays import Floats, Ints, Mask
from pplci.data.context import Column, Context
from pplci.data.covariates import CovariateMatrix
from pplci.data.guides import count_guides
from pplci.data.regime import Regime
from pplci.data.storage import Block, to_dense
from pplci.dataset.dataset import Dataset
from pplci.structure.experiments import MIN_ARM_SIZE, has_assigned_levels, has_varying_values

UNUSED = -1
"""The arm of a row that is neither one cause's nor a control."""
UNMEASURED = -1
"""The variable index of a cause that is not a column."""
ARM_LABELS = ("control", "treated")
"""An unmeasured cause appears in a pair's table as 0 or 1, with these labels."""
MIN_PARTNER_SCORE = 4.0
"""With several targets in a cell, the other targets' effects are adjusted for if their z score exceeds this."""
GUIDE_COUNT_NAME = "guides in the cell"
_MIN_WITHIN_CLUSTER_FRACTION = 0.9
"""Of the treated rows, in clusters that have controls. With fewer, the comparison is across clusters."""
_MAX_ROWS_PER_COMBINATION = 10
"""Combinations of targets that have more rows on average were designed, and not drawn at random."""


@dataclass(frozen=True, eq=False)
class Arms:
    """Arm k is that of `causes[k]`. All row indices are ascending."""

    data: Dataset
    causes: tuple[str, ...]
    """A name repeats where the arms are the guides of one target, or its clusters."""
    treated_rows: Sequence[Ints]
    control_rows: Ints
    """Each arm is compared with those of these rows that are not its own."""
    is_hard: Mask
    """`(row,)`: whether the value of the row's cause counts as assigned."""
    covariates: CovariateMatrix
    """The declared ones, the cluster if `is_within_clusters`, and the number of guides if `has_many_targets`."""
    is_within_clusters: bool
    has_many_targets: bool
    """Whether most cells have several targets, so that `control_rows` are all rows."""

    is_regrouped: bool = False
    """Whether the arms are other groups of rows than the targets' own."""

    @classmethod
    def from_targets(cls, data: Dataset, causes: Sequence[str]) -> Arms:
        """The arms of `causes`, which are targets of `data`."""
        target_counts = np.array([len(regime.all_targets) for regime in data.regimes])
        has_many_targets = data.is_screen and _has_many_random_targets(target_counts, data.counts)
        is_control = (target_counts == 0)[data.codes] | has_many_targets
        columns: dict[str, Column] = {}
        is_within_clusters = False
        if data.context.cluster and data.clusters is not None:
            is_treated = (target_counts > 0)[data.codes]
            has_controls = np.isin(data.clusters[is_treated], data.clusters[is_control])
            is_within_clusters = int(has_controls.sum()) > _MIN_WITHIN_CLUSTER_FRACTION * len(has_controls)
            columns |= [data.context.cluster] if is_within_clusters else []
        if has_many_targets:
            guides = data.context.guides
            guide_counts = target_counts[data.codes] if guides is None else count_guides(guides)
            columns[GUIDE_COUNT_NAME] = guide_counts.astype(float)
        columns = {name: column for name, column in columns.items() if name not in data.covariate_names}
        covariates = data.context.add_covariates(columns).covariates if columns else None
        is_hard = np.array([bool(regime.targets) for regime in data.regimes])[data.codes] & (not has_many_targets)
        return cls(
            data,
            tuple(causes),
            _find_treated_rows(data, causes, has_many_targets),
            np.flatnonzero(is_control),
            is_hard,
            covariates or data.covariate_matrix,
            bool(is_within_clusters),
            has_many_targets,
        )

    def regroup(self, causes: Sequence[str], treated_rows: Sequence[Ints]) -> Arms:
        """Other arms with the same controls, each compared with them as a whole."""
        return replace(
            self,
            causes=tuple(causes),
            treated_rows=treated_rows,
            is_hard=np.zeros_like(self.is_hard),
            is_regrouped=True,
        )

    def include_all_targets(self) -> Arms:
        """The arms of all targets of the screen, in their order."""
        targets = self.data.targets
        if self.causes == targets and not self.is_regrouped:
            return self
        return self.regroup(targets, _find_treated_rows(self.data, targets, self.has_many_targets))

    @property
    def sandwich_clusters(self) -> Ints | None:
        """`(row,)`: the clusters of the robust variance. Those that are fixed effects get a variance component."""
        return None if self.is_within_clusters else self.data.clusters

    @cached_property
    def cause_variables(self) -> Ints:
        """`(cause,)`: its index among the variables, or UNMEASURED."""
        indices = {name: index for index, name in enumerate(self.data.variables)}
        return np.array([indices.get(name, UNMEASURED) for name in self.causes], int)

    @cached_property
    def arm_by_row(self) -> Ints:
        """`(row,)`: its cause's index, the number of causes for a control, or UNUSED. Arms must not share rows."""
        arms = np.full(len(self.is_hard), UNUSED)
        arms[self.control_rows] = len(self.causes)
        for cause, rows in enumerate(self.treated_rows):
            arms[rows] = cause
        return arms

    @cached_property
    def membership(self) -> sparse.csr_array:
        """`(row, cause)`: 1 for each treated row."""
        rows, starts = np.concatenate(self.treated_rows), np.append(0, self.treated_counts.cumsum())
        shape = len(self.is_hard), len(self.causes)
        return sparse.csc_array((np.ones(len(rows), np.float32), rows, starts), shape).tocsr()

    @cached_property
    def control_counts(self) -> Ints:
        """`(cause,)`: the number of its controls."""
        is_control = np.bincount(self.control_rows, minlength=len(self.is_hard))
        return len(self.control_rows) - np.array([is_control[rows].sum() for rows in self.treated_rows], int)

    @property
    def is_partition(self) -> bool:
        """Whether no treated row is among the `control_rows`, as the linear fast paths require."""
        return bool((self.control_counts == len(self.control_rows)).all())

    def get_hard_intervention_rows(self, cause: int) -> Ints:
        """The indices of the treated rows whose intervention is hard."""
        rows = self.treated_rows[cause]
        return rows[self.is_hard[rows]]

    def get_compared_rows(self, cause: int) -> Ints:
        """The indices of the treated rows and the controls, in ascending order."""
        return np.union1d(self.control_rows, self.treated_rows[cause])

    @cached_property
    def treated_counts(self) -> Ints:
        """`(cause,)`: the number of treated observations."""
        return np.array([len(rows) for rows in self.treated_rows], int)

    @cached_property
    def has_both_arms(self) -> Mask:
        """`(cause,)`: whether there are enough treated observations and controls to compare."""
        return np.minimum(self.treated_counts, self.control_counts) >= MIN_ARM_SIZE

    @cached_property
    def cause_values(self) -> Floats:
        """`(row,)`: each treated row's value of its measured cause."""
        return self.data.matrix.take_entries(np.append(self.cause_variables, 0).clip(0)[self.arm_by_row])

    @cached_property
    def _control_values(self) -> dict[int, Floats]:
        """By cause, for those whose hard interventions have several values: its values in the controls."""
        rows = map(self.get_hard_intervention_rows, range(len(self.causes)))
        causes = [cause for cause, each in enumerate(rows) if len(each) and np.ptp(self.cause_values[each]) > 0]
        if not causes:
            return {}
        values = self.data.matrix.take(self.control_rows, self.cause_variables[causes])
        return {cause: to_dense(values[:, [column]])[:, 0] for column, cause in enumerate(causes)}

    def _has_placebo(self, cause: int) -> bool:
        return bool(self.has_both_arms[cause]) and np.ptp(self._control_values[cause]) == 0

    def get_doses(self, cause: int) -> tuple[Ints, Floats]:
        """If `has_varying_values`: the rows of the hard interventions and of any placebo arm, and their doses."""
        rows = self.get_hard_intervention_rows(cause)
        if not self._has_placebo(cause):
            return rows, self.cause_values[rows]
        return np.append(rows, self.control_rows), np.append(self.cause_values[rows], self._control_values[cause])

    @cached_property
    def has_varying_values(self) -> Mask:
        """`(cause,)`: whether the instrument is the intervention value, and not the contrast with the controls."""
        is_instrument = np.zeros(len(self.causes), bool)
        for cause, control_values in self._control_values.items():
            values = self.cause_values[self.get_hard_intervention_rows(cause)]
            pooled = np.append(control_values, self.cause_values[self.treated_rows[cause]])
            is_dispersed = len(values) > MIN_ARM_SIZE and has_varying_values(values[None], pooled[None])[0]
            is_instrument[cause] = is_dispersed or self._has_placebo(cause)
        return is_instrument

    @cached_property
    def may_be_soft(self) -> Mask:
        """`(cause,)`: whether its values vary, it has controls, and nothing shows that its interventions are hard."""
        may_be_soft = self.has_varying_values & self.has_both_arms & (not self.data.context.is_hard_declared)
        for cause in np.flatnonzero(may_be_soft).tolist():
            values = self.cause_values[self.get_hard_intervention_rows(cause)]
            may_be_soft[cause] = not has_assigned_levels(values, self._control_values[cause])
        return may_be_soft

    @property
    def has_experiment(self) -> Mask:
        return self.has_both_arms | self.has_varying_values


def _has_many_random_targets(target_counts: Ints, row_counts: Ints) -> bool:
    """Both arguments are `(regime,)`."""
    combinations = row_counts[target_counts > 1]
    if combinations.sum() <= row_counts[target_counts == 1].sum():
        return False
    return bool(combinations.mean() <= _MAX_ROWS_PER_COMBINATION or target_counts.all())


def _find_treated_rows(data: Dataset, causes: Sequence[str], has_many_targets: bool) -> list[Ints]:
    regimes_by_cause: dict[str, list[int]] = {name: [] for name in causes}
    for code, regime in enumerate(data.regimes):
        for name in regime.all_targets if has_many_targets or len(regime.all_targets) == 1 else ():
            regimes_by_cause.get(name, []).append(code)
    row_indices = np.arange(len(data.codes))
    rows = sparse.csr_array(
        (np.ones(len(row_indices), bool), (data.codes, row_indices)), (len(data.regimes), len(data))
    )
    return [np.sort(rows[regimes_by_cause[name]].indices).astype(int) for name in causes]


@dataclass(frozen=True, eq=False)
class PairTableBuilder:
    """Builds two-variable tables on the observations of one cause's experiment. Their values are read on first use."""

    arms: Arms
    cause: int
    library_sizes: Floats | None = None
    """`(row,)`: if given, they become a covariate."""

    @cached_property
    def _rows(self) -> Ints:
        return self.arms.get_compared_rows(self.cause)

    @cached_property
    def _is_treated(self) -> Mask:
        return np.isin(self._rows, self.arms.treated_rows[self.cause])

    @cached_property
    def _regimes(self) -> tuple[tuple[Regime, ...], Ints]:
        data, name = self.arms.data, self.arms.causes[self.cause]
        as_measured = Regime(soft=(name,), condition=name.casefold())
        if self.arms.has_many_targets:
            return (Regime(), as_measured), self._is_treated.astype(np.uint16)
        regime_indices, codes = np.unique(data.codes[self._rows], return_inverse=True)
        regimes = (data.regimes[index] for index in regime_indices)
        return tuple(as_measured if regime.unmeasured else regime for regime in regimes), codes.astype(np.uint16)

    @cached_property
    def _context(self) -> Context:
        is_used = np.zeros(len(self.arms.data), bool)
        is_used[self._rows] = True
        context = replace(self.arms.data.context, categories={}, library_size=None, guides=None)
        if self.library_sizes is not None:
            context = context.add_covariates({"log library size": np.log1p(self.library_sizes)})
        return context.select_rows(is_used) if is_used.any() else Context()

    def build_table(self, outcome: int) -> Dataset:
        """`outcome` is an index among the screen's variables."""
        data, cause_variable = self.arms.data, int(self.arms.cause_variables[self.cause])
        names, (regimes, codes) = (self.arms.causes[self.cause], data.variables[outcome]), self._regimes
        cached_blocks: list[Block] = []

        def read_blocks() -> Iterator[Block]:
            if not cached_blocks:
                values = to_dense(data.matrix.take(self._rows, np.array([max(cause_variable, 0), outcome]))).T.copy()
                if cause_variable == UNMEASURED:
                    values[0] = self._is_treated
                cached_blocks.append(Block(values[None], codes))
            return iter(cached_blocks)

        labels = {name: pair for name, pair in data.labels.items() if name in names}
        if cause_variable == UNMEASURED:
            labels[names[0]] = ARM_LABELS
        context = replace(self._context, labels=labels, covariates=None)
        table = Dataset.from_parts(names, regimes, read_blocks, notes=data.notes, sources=data.sources, context=context)
        # The covariates are attached afterwards, since the screen's notes already describe them.
        table.context = replace(context, covariates=self._context.covariates)
        table.codes, table.counts = codes, np.bincount(codes, minlength=len(regimes))
        return table
