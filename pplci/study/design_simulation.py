"""Simulate designs, analyse each as the real experiment will be, and rank them."""

import gc
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr, stdtrit

from pplci.api.complete_cases import pose_adapted
from pplci.api.model import as_model
from pplci.arrays import Floats, Ints, split_into_slices
from pplci.data.context import Column, Context
from pplci.data.statistics import SufficientStatistics, compute_statistics, merge_factor_pairs
from pplci.data.storage import Block
from pplci.dataset.dataset import Dataset
from pplci.dataset.recoding import get_categorical
from pplci.errors import BudgetError, NotApplicableError, format_names
from pplci.methods.method import Method
from pplci.methods.runner import run_method
from pplci.problem.question import Question
from pplci.progress import count_steps, track_progress
from pplci.search.builder import has_few_states, is_dense_search_quick
from pplci.search.dense import estimate_dense_bytes
from pplci.simulation.interventions import Arm, Do, Soft
from pplci.simulation.system import System
from pplci.study.designs import allocate_rows
from pplci.study.scores import Measures, compute_batch_size, compute_scores, sum_scores

SCREENING_REPLICATION_COUNT = 50
"""With many designs, each first gets this many replications. Those significantly worse than the best are eliminated."""
_FIRST_ROUND_REPLICATION_COUNT = 10
"""An earlier round, where a replicate is so large that a batch has fewer than this."""
_TOP_DESIGN_COUNT = 4
"""This many of the best designs are never eliminated."""
_ELIMINATION_Z_SCORE = 4.0
"""A design is eliminated if it is this many standard errors worse than the best; in the first round, the t quantile."""

Row = dict[str, Any]


class Ranking(NamedTuple):
    table: pd.DataFrame
    refused: list[str]
    """The designs whose rows the method cannot analyse."""
    stopping_counts: list[int]
    """For each design that was eliminated, its replications."""


@dataclass(frozen=True)
class DesignSimulation(ABC):
    question: Question
    """It is asked again of each batch of simulated rows."""
    method: Method
    replications: int

    @abstractmethod
    def simulate_design(self, arms: list[Arm]) -> Measures: ...

    @abstractmethod
    def get_batch_size(self, arms: list[Arm]) -> int:
        """The number of replicates that are analysed at once."""

    def rank_designs(self, designs: Mapping[str, list[Arm]], by_power: bool = False) -> Ranking:
        """A plan's table. Of designs that do equally well, the one with the least intervening comes first."""

        def rank(row: Row) -> tuple[float, ...]:
            treated = [arm for arm in designs[row["design"]] if arm.targets]
            # Designs that use the same rows for the answer differ only by rounding.
            width, negative_power = float(f"{row['width']:.9g}"), -row["excludes_zero"]
            criteria = (
                (negative_power, width, row["unbounded"]) if by_power else (width, row["unbounded"], negative_power)
            )
            return (*criteria, len({arm.targets for arm in treated}), sum(arm.rows for arm in treated))

        counts = [self.replications]
        if len(designs) > 2 * _TOP_DESIGN_COUNT:
            is_slow = min(map(self.get_batch_size, designs.values())) < _FIRST_ROUND_REPLICATION_COUNT
            rounds = [_FIRST_ROUND_REPLICATION_COUNT] * is_slow + [SCREENING_REPLICATION_COUNT]
            counts = [count for count in rounds if 2 * count <= self.replications] + counts
        with count_steps("Trying designs", len(counts)) as step:
            rows, refused = replace(self, replications=counts[0])._simulate_designs(designs)
            eliminated: list[tuple[Row, int]] = []
            for previous_count, count in pairwise(counts):
                step()
                earlier, rows = sorted(rows, key=rank), []
                for row in track_progress(earlier, "Trying the best designs", len(earlier)):
                    top = rows[:_TOP_DESIGN_COUNT]
                    if len(top) == _TOP_DESIGN_COUNT and _is_significantly_worse(
                        row, min(top, key=rank), by_power, previous_count
                    ):
                        eliminated.append((row, previous_count))
                    else:
                        measures = replace(self, replications=count).simulate_design(designs[row["design"]])
                        rows.append(_build_row(row["design"], measures))
        table = pd.DataFrame(sorted([*rows, *(row for row, _ in eliminated)], key=rank))
        return Ranking(table, refused, [count for _, count in eliminated])

    def _simulate_designs(self, designs: Mapping[str, list[Arm]]) -> tuple[list[Row], list[str]]:
        """The table rows, and the names of the designs that the method refuses."""
        rows, refusals = [], {}
        for name, arms in track_progress(designs.items(), "Trying designs", len(designs)):
            try:
                rows.append(_build_row(name, self.simulate_design(arms)))
            except NotApplicableError as error:
                refusals[name] = str(error)
        if not rows:
            raise NotApplicableError(next(iter(refusals.values())))
        return rows, list(refusals)


@dataclass(frozen=True)
class SystemSimulation(DesignSimulation):
    systems: System
    pilot: Dataset | None

    def count_rows(self, arms: list[Arm]) -> int:
        return sum(arm.rows for arm in arms) + (0 if self.pilot is None else len(self.pilot))

    def is_analysed_by_experiment(self, arms: list[Arm]) -> bool:
        """If so, the design needs no search over orders."""
        is_set = any(tuple(arm.targets) == self.question.names(0)[:1] for arm in arms)
        is_default = self.method.name == "auto" and self.question.model.confounding != "none"
        return self.method.name == "experiment" or (is_default and is_set)

    def get_batch_size(self, arms: list[Arm]) -> int:
        shape = len(self.systems.variables), self.count_rows(arms)
        return compute_batch_size(*shape, self.question.model, not self.is_analysed_by_experiment(arms))

    def simulate_design(self, arms: list[Arm]) -> Measures:
        # Every design gets the same systems and random numbers, which reduces the variance of the ranking.
        rng, scores = np.random.default_rng(self.question.random_seed), []
        spans = split_into_slices(self.replications, self.get_batch_size(arms))
        for span in track_progress(spans, "Simulating", len(spans)):
            scores.append(self._score(self.systems.select(span).draw(arms, span.stop - span.start, rng)))
            # The batch leaves large arrays in cycles of references, in too few objects to set off a collection.
            gc.collect(1)
        [sums] = sum_scores(scores)
        return Measures.from_sums(sums)

    def _score(self, new: Dataset) -> Floats:
        question = self.question
        pose = partial(
            Question.pose, alpha=question.alpha, random_seed=question.random_seed, contrast=question.contrast
        )
        data, pairs = new if self.pilot is None else _prepend_pilot(self.pilot, new), [question.names(0)]
        model = as_model(question.model)
        adapted = None if model.has_plain_nodes else pose_adapted(pose, data, pairs, model, self.method)
        batch_question = adapted or pose(data, pairs, model)
        # A plan does not report coverage, so any value serves as the truth.
        return compute_scores(run_method(self.method, batch_question), truth=np.zeros(1))


def _is_significantly_worse(row: Row, best: Row, by_power: bool, replication_count: int) -> bool:
    """`row` is from `replication_count` replications, and `best` from more."""
    if by_power:
        # This bounds the standard error of any proportion. The estimated one is 0 at 0 and at 1.
        margin = _ELIMINATION_Z_SCORE * 0.5 / math.sqrt(replication_count)
        return bool(row["excludes_zero"] + margin < best["excludes_zero"])
    if best["unbounded"] or row["unbounded"]:
        return not best["unbounded"]
    critical_value = _ELIMINATION_Z_SCORE
    if replication_count < SCREENING_REPLICATION_COUNT:
        critical_value = stdtrit(replication_count - 1, ndtr(_ELIMINATION_Z_SCORE))
    return bool(row["width"] - best["width"] > critical_value * math.hypot(row["width_error"], best["width_error"]))


def _build_row(name: str, measures: Measures) -> Row:
    """If any set is unbounded, so is the expected width."""
    return {
        "design": name,
        "width": math.inf if measures.unbounded else measures.width,
        "width_error": math.nan if measures.unbounded else measures.width_error,
        "excludes_zero": 1 - measures.contains_zero,
        "excludes_zero_error": measures.contains_zero_error,
        "unbounded": measures.unbounded,
    }


def _prepend_pilot(pilot: Dataset, new: Dataset) -> Dataset:
    """The pilot's rows before each replicate's new ones. The pilot's statistics are not computed again."""
    regimes = tuple(dict.fromkeys((*pilot.regimes, *new.regimes)))
    new_codes = np.array([regimes.index(regime) for regime in new.regimes], np.uint16)
    new_rows = Block(new.rows.values, new_codes[new.rows.codes])
    pilot_rows = Block(pilot.rows.values.repeat(new.replicates, axis=0), pilot.rows.codes)

    shift = pilot.shift.repeat(new.replicates, axis=0)
    factors, counts, *_ = compute_statistics([new_rows], shift, len(regimes))
    in_pilot = slice(len(pilot.regimes))
    factors[:, in_pilot] = merge_factor_pairs(
        factors[:, in_pilot], pilot.summary.factors.repeat(new.replicates, axis=0)
    )
    counts[in_pilot] += pilot.counts
    # The planned arms are hard or soft as declared, and they share regimes with the pilot's.
    auxiliary = {name: _concatenate_column(pilot, new, name) for name in new.context.auxiliary}
    labels = {name: levels for name, levels in pilot.labels.items() if len(levels) > 2}
    summary, context = (
        SufficientStatistics(factors, counts, shift),
        Context(labels, auxiliary=auxiliary, is_hard_declared=True),
    )
    return Dataset.from_parts(pilot.variables, regimes, [pilot_rows, new_rows], summary, context=context)


def _concatenate_column(pilot: Dataset, new: Dataset, name: str) -> Column:
    """Join an auxiliary column. The new rows' groups are distinct from the pilot's."""
    first, second = pilot.context.auxiliary[name], new.context.auxiliary[name]
    if isinstance(second, pd.Categorical):
        labels = [f"new {label}" for label in second]
    elif isinstance(first, pd.Categorical):
        labels = list(get_categorical(new, name))
    else:
        return np.concatenate((first, second))
    return pd.Categorical([*get_categorical(pilot, name), *labels])


SCREEN_NOTE = (
    "Left out: new doses, other targets and the model check, which need a model of all the screen's variables. New "
    "rows were resampled from the cause's and the controls', which join them. Any covariates were not used."
)


@dataclass(frozen=True)
class ScreenResampling(DesignSimulation):
    """A follow-up to a screen: further observations of the intervention and the controls, resampled from its own."""

    @cached_property
    def _rows(self) -> tuple[Ints, Ints]:
        """The controls, and the treated rows."""
        is_treated = self.question.data.targeted[self.question.data.codes, 0]
        return np.flatnonzero(~is_treated), np.flatnonzero(is_treated)

    def build_designs(self, budget: int, shares: list[float]) -> dict[str, list[Arm]]:
        data = self.question.data
        cause, (controls, treated) = data.variables[0], (data.rows.values[0, 0, rows] for rows in self._rows)
        arm: Arm = Do(cause, 0, treated.mean(), treated.std())
        if data.soft.any() and len(controls):
            arm = Soft(cause, 0, shift=treated.mean() - controls.mean())
        shares = shares if len(controls) else [0.0]
        return {f"more of {cause}, {share:.0%} controls": allocate_rows(budget, share, [arm]) for share in shares}

    def get_batch_size(self, arms: list[Arm]) -> int:
        return compute_batch_size(2, len(self.question.data) + sum(arm.rows for arm in arms), self.question.model)

    def simulate_design(self, arms: list[Arm]) -> Measures:
        question, pilot = self.question, self.question.data
        rng, scores = np.random.default_rng(question.random_seed), []
        for span in split_into_slices(self.replications, self.get_batch_size(arms)):
            count = span.stop - span.start
            blocks = [Block(pilot.rows.values.repeat(count, axis=0), pilot.codes)]
            for arm in arms:
                pool = self._rows[bool(arm.targets)]
                for code, new in zip(
                    *np.unique(rng.choice(pilot.codes[pool], arm.rows), return_counts=True), strict=True
                ):
                    # A resample of the pilot stands for each replication's truth, which the pilot only estimates.
                    own = np.flatnonzero(pilot.codes == code)
                    truth = rng.choice(own, (count, len(own)))
                    drawn = np.take_along_axis(truth, rng.integers(len(own), size=(count, new)), axis=1)
                    values = np.ascontiguousarray(pilot.rows.values[0][:, drawn].swapaxes(0, 1))
                    blocks.append(Block(values, np.full(new, code)))
            context = Context(is_hard_declared=question.data.context.is_hard_declared)
            data = Dataset.from_parts(pilot.variables, pilot.regimes, blocks, context=context)
            batch_question = replace(question, problem=replace(question.problem, data=data))
            scores.append(compute_scores(run_method(self.method, batch_question), truth=np.zeros(1)))
        [sums] = sum_scores(scores)
        return Measures.from_sums(sums)


_MAX_DESIGN_COST = 4_000_000_000
"""For one design, in the time that one byte of a dense search takes."""
_BOUNDING_COST = 400_000
"""For each variable, past the exact search."""
_PRODUCTS_PER_COST_UNIT = 10
"""Drawing rows and reducing them to statistics takes rows times variables squared of those."""
_MIN_LIMITED_VARIABLE_COUNT = 17
"""With fewer, the time follows from the rows and the replications, which the user chose."""
_MIN_REPLICATION_COUNT = 10


class CostLimitedDesigns:
    """A `DesignFactory` that excludes, with a note, designs that would take over about a minute to simulate."""

    def __init__(self, build_designs: Callable[[int], dict[str, list[Arm]]], simulation: SystemSimulation) -> None:
        self._build_designs, self._simulation = build_designs, simulation
        self.notes: list[str] = []
        """On the designs that were last asked for."""

    def __call__(self, rows: int) -> dict[str, list[Arm]]:
        designs, self.notes = self._build_designs(rows), []
        if self._simulation.question.problem.variable_count < _MIN_LIMITED_VARIABLE_COUNT:
            return designs
        max_replications = {name: _MAX_DESIGN_COST // self._estimate_cost(arms) for name, arms in designs.items()}
        excluded = [name for name, count in max_replications.items() if count < self._simulation.replications]
        if not excluded:
            return designs
        count = max(max_replications[name] for name in excluded)
        fewer = f"at most {count} replications, " if count >= _MIN_REPLICATION_COUNT else ""
        model = self._simulation.question.model
        knowledge = "" if model.graph is not None else f"a model with {'finer ' * bool(model.tiers)}tiers or a graph, "
        advice = f"Use {fewer}{knowledge}fewer variables, or pass them as designs."
        if len(excluded) == len(designs):
            raise BudgetError(f"Each of the designs would take too long to simulate. {advice}")
        self.notes = [f"These designs were left out, as they would take too long: {format_names(excluded)}. {advice}"]
        return {name: arms for name, arms in designs.items() if name not in excluded}

    def _estimate_cost(self, arms: list[Arm]) -> int:
        """For one replication."""
        question = self._simulation.question
        size, rows = question.problem.variable_count, self._simulation.count_rows(arms)
        # Each regime's statistics cost at least as much as a row for each variable.
        cost = (rows + len(arms) * size) * size**2 // _PRODUCTS_PER_COST_UNIT
        if self._simulation.is_analysed_by_experiment(arms) or question.model.graph is not None:
            return cost
        if is_dense_search_quick(size, True) and not question.knowledge.precedes.any():
            return cost + estimate_dense_bytes(size, 1, True)
        return cost + (size * _BOUNDING_COST) // (4 if has_few_states(question.knowledge.precedes) else 1)
