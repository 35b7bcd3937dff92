"""Kernels that score candidate terms: a parent term times a function of one feature.

A candidate has two squared t statistics. One is its coefficient's in the outcome equation. The other is its
*imbalance*: how far the estimator's present weights are from giving its true contribution to the estimand. Omitting the
term biases the estimate in proportion to their product. One pass over the observations sums them by bin, and then
scores every smooth function, step, hinge and subset of levels.
"""

import math
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints
from pplci.estimators.adaptive.cause_basis import LINEAR_CAUSE
from pplci.estimators.adaptive.features import LINEAR, MAX_BINS, SMOOTH_FUNCTION_COUNT, TABLE_COUNT, Features
from pplci.numerics.kernel import inline, kernel

_CURVE_PENALTY, _HINGE_PENALTY, _STEP_PENALTY = 1.0, 3.0, 4.0
"""About twice the logarithm of the effective number of functions of each kind."""
_PENALTY_PER_LEVEL = 0.8
"""The best subset of levels gains about 2 / pi for each level by chance."""
_MIN_SUPPORT = 6
"""Observations on each side of a step. A hinge needs twice as many."""
_COLLINEARITY_TOLERANCE = 1e-6
_CHANCE_IMBALANCE = 2.0
_TIE_TOLERANCE = 1e-7
"""Relative. A step or a hinge often spans the same space as its mirror image, and rounding must not select one."""
SCREENING = -1
_LANE_COUNT = 4
"""The sums that one pass over the rows accumulates for each bin."""
_ZEROS = 0.0, 0.0, 0.0, 0.0
type Lanes = tuple[float, float, float, float]
_OUTCOME, _IMBALANCE, _NORM, _VARIANCE = range(_LANE_COUNT)
"""The lanes of a bin's sums. The last two are of the squares of the term and of its imbalance."""


class ScoreRule(NamedTuple):
    residual_variance: float
    weight_variance: float
    """The squared norm of the estimator's weights, divided by `df`."""
    df: float
    imbalance_cap: float
    """The most that imbalance adds to the outcome's statistic. Infinite to score by imbalance alone."""
    min_relevance: float
    """A term must change the estimate's mean squared error by this fraction."""
    min_score: float = 0.0
    """Lower scores are not needed, and may be reported as minus infinity."""


class RegressionState(NamedTuple):
    """What the kernels read of a `GrowingRegression`, for one response."""

    vectors: Floats
    """`(vector, observation)`: the orthonormal basis."""
    residuals: Floats
    population: Floats
    weights: Floats
    row_scale: Floats
    """These four are `(observation,)`."""
    cause_columns: Floats
    """`(function, observation)`."""
    cause_differences: Floats
    """`(function,)`: the change of each over the contrast."""


class Scans(NamedTuple):
    """A batch of scans. Each scores the products of one parent term with functions of some features."""

    fields: Ints
    """`(scan, field)`: the parent's cause function, its factor count, the half-open range of features, and the first
    feature's entry in `Projections`. The entry is `SCREENING` for approximate scores, of the features from 0."""
    factor_features: Ints
    """`(factor,)`: the factors of all the parents, in order."""
    factor_tables: Floats
    """`(factor, bin)`."""


class Workspace(NamedTuple):
    """Scratch arrays. After `score_candidates`, the first two describe the last candidate of the last scan."""

    best_table: Floats
    """`(bin,)`: the feature's best function."""
    factor: Floats
    """`(observation,)`: the product of the parent's functions of features."""
    rows: Ints
    column: Floats
    """Both `(row,)`: where `factor` is not 0, and the parent's values there. Steps and hinges make those rows few."""
    summands: Floats
    """`(row, lane)`: what each row adds to the sums of its bin."""
    sums: Floats
    coordinates: Floats
    """Both `(feature, bin, lane)`. The second has the parent's products with four vectors of the basis."""
    moments: Floats
    """`(table, 2, lane)`: sums over the bins, weighted by a table and by its square."""

    @classmethod
    def allocate(cls, feature_count: int, observation_count: int) -> Workspace:
        factor, column = np.empty((2, observation_count))
        sums, coordinates = np.empty((2, feature_count, MAX_BINS, _LANE_COUNT))
        # Unsigned indices need no check for wraparound.
        rows, summands = np.empty(observation_count, np.uint32), np.empty((observation_count, _LANE_COUNT))
        return cls(
            np.empty(MAX_BINS),
            factor,
            rows,
            column,
            summands,
            sums,
            coordinates,
            np.empty((TABLE_COUNT, 2, _LANE_COUNT)),
        )


class Projections(NamedTuple):
    """The squared norms of some candidates' projections on the first vectors of the basis.

    An entry is for one parent and one feature. The basis only grows, so an entry is updated and not recomputed.
    """

    vector_counts: Ints
    """`(entry,)`."""
    of_tables: Floats
    """`(entry, table)`."""
    of_knots: Floats
    """`(entry, position, lane)`: of the step and of the hinge in a sweep from the left, and then from the right."""
    row_counts: Ints
    """`(entry, bin)`: the observations at which the parent is not 0."""

    @classmethod
    def allocate(cls, count: int) -> Projections:
        of_tables, of_knots = np.empty((count, TABLE_COUNT)), np.empty((count, MAX_BINS, _LANE_COUNT))
        return cls(np.zeros(count, int), of_tables, of_knots, np.empty((count, MAX_BINS), np.int32))


@inline
def _compute_min_statistic(rule: ScoreRule, imbalance_statistic: float) -> float:
    """A term removes its outcome statistic over `df` of the variance, and that times its imbalance as squared bias."""
    return rule.min_relevance * rule.df / (1 + max(imbalance_statistic - _CHANCE_IMBALANCE, 0.0))


@inline
def _combine_statistics(
    rule: ScoreRule, outcome_statistic: float, imbalance_statistic: float, variance_step: float
) -> float:
    if math.isinf(rule.imbalance_cap):
        return imbalance_statistic / (1 + variance_step) if variance_step > rule.min_relevance else -math.inf
    if outcome_statistic < _compute_min_statistic(rule, imbalance_statistic):
        return -math.inf
    return outcome_statistic + min(imbalance_statistic, rule.imbalance_cap)


@kernel
def combine_statistics(
    rule: ScoreRule, outcome_statistic: float, imbalance_statistic: float, step: float
) -> tuple[float, float]:
    """A candidate's score, and the least outcome statistic at which it is relevant.

    `step` is the fraction that it adds to the estimate's variance.
    """
    return _combine_statistics(rule, outcome_statistic, imbalance_statistic, step), _compute_min_statistic(
        rule, imbalance_statistic
    )


@inline
def _score_candidate(
    rule: ScoreRule, outcome: float, imbalance: float, new: float, total: float, variance: float
) -> float:
    """`total` is the candidate's squared norm, `new` the part outside the basis, and `variance` the imbalance's."""
    # Nearly all candidates fail this upper bound, which needs no division.
    if math.isinf(rule.imbalance_cap):
        if imbalance * imbalance < rule.min_score * rule.weight_variance * new:
            return -math.inf
    elif outcome * outcome < (rule.min_score - rule.imbalance_cap) * rule.residual_variance * new:
        return -math.inf
    if not new > _COLLINEARITY_TOLERANCE * total > 0:
        return -math.inf
    classical = imbalance * imbalance / (new * rule.weight_variance)
    robust = imbalance * imbalance * total / (new * variance) if variance > 0 else 0.0
    return _combine_statistics(
        rule, outcome * outcome / (new * rule.residual_variance), min(classical, robust), classical / rule.df
    )


@inline
def _load_row(array: Floats, row: int | np.uint64) -> Lanes:
    return array[row, 0], array[row, 1], array[row, 2], array[row, 3]


@inline
def _load_lanes(array: Floats, item: int, row: int) -> Lanes:
    return array[item, row, 0], array[item, row, 1], array[item, row, 2], array[item, row, 3]


@inline
def _store_lanes(lanes: Lanes, array: Floats, item: int, row: int) -> None:
    array[item, row, 0], array[item, row, 1], array[item, row, 2], array[item, row, 3] = lanes


@inline
def _accumulate_lanes(lanes: Lanes, array: Floats, item: int, row: int) -> None:
    for lane in range(_LANE_COUNT):
        array[np.uint64(item), row, lane] += lanes[lane]


@inline
def _add_multiple(total: Lanes, factor: float, lanes: Lanes) -> Lanes:
    a, b, c, d = total
    return a + factor * lanes[0], b + factor * lanes[1], c + factor * lanes[2], d + factor * lanes[3]


@inline
def _sum_squares(lanes: Lanes) -> float:
    return lanes[0] * lanes[0] + lanes[1] * lanes[1] + lanes[2] * lanes[2] + lanes[3] * lanes[3]


@inline
def _exceeds_score(score: float, other: float) -> bool:
    return score - _TIE_TOLERANCE * abs(score) > other


@inline
def _get_sign_lane(rule: ScoreRule) -> int:
    """The sum whose sign assigns a level to a subset."""
    return _IMBALANCE if math.isinf(rule.imbalance_cap) else _OUTCOME


@kernel
def score_candidates(
    rules: tuple[ScoreRule, ScoreRule],
    state: RegressionState,
    scans: Scans,
    features: Features,
    projections: Projections,
    work: Workspace,
    scores: Floats,
) -> float:
    """Fill each scan's range of `scores`, `(scan, feature)`, with the best function's score minus its penalty.

    The second of the `rules` is for a parent that is not the constant or the cause. Returns the last penalty.
    """
    penalty, first_factor = 0.0, 0
    for scan in range(len(scores)):
        fields = scans.fields[scan]
        function, factor_count, span, entry = fields[0], fields[1], (fields[2], fields[3]), fields[4]
        rule = rules[1] if factor_count or function > LINEAR_CAUSE else rules[0]
        row_count = _fill_parent(
            work, state, function, scans, (first_factor, first_factor + factor_count), features.codes
        )
        rows, first_factor = work.rows[:row_count], first_factor + factor_count
        _sum_by_bin(rows, work.summands, features, (max(span[0], 1), span[1]), work.sums)
        if entry == SCREENING:
            _screen_features(rule, features, span[1], work, scores[scan])
        else:
            _update_projections(rule, state.vectors, rows, features, span, projections, entry - span[0], work)
            penalty = _find_best_functions(rule, features, span, projections, entry - span[0], work, scores[scan])
    return penalty


@inline
def _fill_parent(
    work: Workspace, state: RegressionState, function: int, scans: Scans, factor_span: tuple[int, int], codes: Ints
) -> int:
    """Fill `work.factor`, and the first `rows`, `column` and `summands`, and the constant's `sums`.

    Returns the number of those rows.
    """
    factor, rows, column, summands, count = work.factor, work.rows, work.column, work.summands, 0
    residuals, population, weights, row_scale = state.residuals, state.population, state.weights, state.row_scale
    cause_column, cause_difference = state.cause_columns[function], state.cause_differences[function]
    for row in range(factor.size):
        factor[row] = 1.0
    for item in range(factor_span[0], factor_span[1]):
        table, own_codes = scans.factor_tables[item], codes[scans.factor_features[item]]
        for row in range(factor.size):
            factor[row] *= table[own_codes[row]]
    for row in range(factor.size):
        rows[np.uint64(count)] = row
        count += factor[row] != 0
    # The constant has one bin, whose sums stay in a register.
    total = _ZEROS
    for index in range(count):
        own = rows[index]
        value = column[index] = row_scale[own] * cause_column[own] * factor[own]
        imbalance = cause_difference * population[own] * factor[own] - weights[own] * value
        lanes = value * residuals[own], imbalance, value * value, imbalance * imbalance
        summands[index, 0], summands[index, 1], summands[index, 2], summands[index, 3] = lanes
        total = _add_multiple(total, 1.0, lanes)
    _store_lanes(total, work.sums, 0, 0)
    return count


@kernel
def _sum_by_bin(rows: Ints, summands: Floats, features: Features, span: tuple[int, int], sums: Floats) -> None:
    """Fill `sums` for the features in the half-open `span`. Four at a time share their loads of `summands`."""
    (start, stop), codes = span, features.codes
    for feature in range(start, stop):
        for index in range(features.bin_counts[feature]):
            _store_lanes(_ZEROS, sums, feature, index)
    first_group = start + (stop - start) % 4
    for feature in range(start, first_group):
        own_codes = codes[feature]
        for index in range(rows.size):
            code = own_codes[rows[index]]
            _accumulate_lanes(_load_row(summands, index), sums, feature, code)
    for first in range(first_group, stop, 4):
        codes_a, codes_b, codes_c, codes_d = codes[first], codes[first + 1], codes[first + 2], codes[first + 3]
        for index in range(rows.size):
            row, lanes = rows[index], _load_row(summands, index)
            a, b, c, d = codes_a[row], codes_b[row], codes_c[row], codes_d[row]
            _accumulate_lanes(lanes, sums, first, a)
            _accumulate_lanes(lanes, sums, first + 1, b)
            _accumulate_lanes(lanes, sums, first + 2, c)
            _accumulate_lanes(lanes, sums, first + 3, d)


@kernel
def _compute_moments(moments: Floats, sums: Floats, features: Features, feature: int) -> int:
    """Fill `moments` from one feature's `sums`, `(feature, bin, lane)`. Returns the number of tables that it uses."""
    tables, bin_count = features.tables, features.bin_counts[feature]
    table_count = TABLE_COUNT if features.is_discrete[feature] else SMOOTH_FUNCTION_COUNT
    for first in range(0, table_count, 2):
        first_a = second_a = first_b = second_b = _ZEROS
        for index in range(bin_count):
            lanes, a, b = (
                _load_lanes(sums, feature, index),
                tables[feature, first, index],
                tables[feature, first + 1, index],
            )
            first_a, second_a = _add_multiple(first_a, a, lanes), _add_multiple(second_a, a * a, lanes)
            first_b, second_b = _add_multiple(first_b, b, lanes), _add_multiple(second_b, b * b, lanes)
        _store_lanes(first_a, moments, first, 0)
        _store_lanes(second_a, moments, first, 1)
        _store_lanes(first_b, moments, first + 1, 0)
        _store_lanes(second_b, moments, first + 1, 1)
    return table_count if bin_count > 2 else bin_count


@inline
def _screen_features(rule: ScoreRule, features: Features, feature_count: int, work: Workspace, scores: Floats) -> None:
    """Approximate scores, from `work.sums`: candidates are orthogonalized on the parent only."""
    sums, moments, sign_lane = work.sums, work.moments, _get_sign_lane(rule)
    whole = _load_lanes(sums, 0, 0)
    outcome, imbalance, norm, variance = whole[_OUTCOME], whole[_IMBALANCE], whole[_NORM], whole[_VARIANCE]
    # Part of the parent itself is usually in the basis already.
    scores[0] = _score_candidate(rule, outcome, imbalance, norm / 4, norm, variance)
    inverse_norm, min_norm = 1 / norm, 4 * norm / features.codes.shape[1]
    on_parent = inverse_norm * outcome, inverse_norm * imbalance, 0.0, 0.0
    for feature in range(1, feature_count):
        bin_count, best, left, subset = features.bin_counts[feature], -math.inf, _ZEROS, _ZEROS
        for index in range(bin_count):
            lanes = _add_multiple(_load_lanes(sums, feature, index), -sums[feature, index, _NORM], on_parent)
            _store_lanes(lanes, sums, feature, index)
            left = _add_multiple(left, 1.0, lanes)
            total = left[_NORM]
            smaller = min(total, norm - total)
            if smaller > min_norm:
                side_variance = left[_VARIANCE] if smaller == total else variance - left[_VARIANCE]
                new = total * (norm - total) * inverse_norm
                score = _score_candidate(rule, left[_OUTCOME], left[_IMBALANCE], new, smaller, side_variance)
                best = max(best, score - _STEP_PENALTY)
        _compute_moments(moments, sums, features, feature)
        for function in range(LINEAR, SMOOTH_FUNCTION_COUNT):
            first, second = _load_lanes(moments, function, 0), _load_lanes(moments, function, 1)
            new = second[_NORM] - first[_NORM] * first[_NORM] * inverse_norm
            score = _score_candidate(rule, first[_OUTCOME], first[_IMBALANCE], new, second[_NORM], second[_VARIANCE])
            best = max(best, score - _CURVE_PENALTY * (function > LINEAR))
        if features.is_discrete[feature]:
            for index in range(bin_count):
                if sums[feature, index, sign_lane] > 0:
                    subset = _add_multiple(subset, 1.0, _load_lanes(sums, feature, index))
            total, fraction = subset[_NORM], subset[_NORM] * inverse_norm
            new = total - total * fraction
            score = _score_candidate(rule, subset[_OUTCOME], subset[_IMBALANCE], new, total, variance * fraction)
            best = max(best, score - _STEP_PENALTY - _PENALTY_PER_LEVEL * bin_count)
        scores[feature] = best


@inline
def _update_projections(
    rule: ScoreRule,
    vectors: Floats,
    rows: Ints,
    features: Features,
    span: tuple[int, int],
    projections: Projections,
    offset: int,
    work: Workspace,
) -> None:
    """Extend the entries of the features in `span` to all `vectors`. A feature's entry is its index plus `offset`."""
    (start, stop), sums, vector_counts = span, work.sums, projections.vector_counts
    for feature in range(start, stop):
        # Subsets depend on the residuals, so a discrete feature's projections are never reused.
        if features.is_discrete[feature]:
            vector_counts[offset + feature] = 0
            for index in range(features.bin_counts[feature]):
                signed_sum = sums[feature, index, _get_sign_lane(rule)]
                features.tables[feature, TABLE_COUNT - 2, index] = signed_sum > 0
                features.tables[feature, TABLE_COUNT - 1, index] = signed_sum < 0
        if not vector_counts[offset + feature]:
            _reset_entry(projections, offset + feature, features, feature, rows, work.column)
    # Consecutive features whose entries lack the same vectors are updated together.
    first = start
    for feature in range(start + 1, stop + 1):
        if feature == stop or vector_counts[offset + feature] != vector_counts[offset + first]:
            _add_projections(projections, offset, features, (first, feature), vectors, rows, work)
            first = feature


@inline
def _find_best_functions(
    rule: ScoreRule,
    features: Features,
    span: tuple[int, int],
    projections: Projections,
    offset: int,
    work: Workspace,
    scores: Floats,
) -> float:
    """Exact scores, from `work.sums` and the updated `projections`. Returns the penalty of `work.best_table`."""
    (start, stop), sums, penalty = span, work.sums, 0.0
    for feature in range(start, stop):
        entry, bin_count = offset + feature, features.bin_counts[feature]
        counts, tables = projections.row_counts[entry, :bin_count], features.tables[feature]
        table_count = _compute_moments(work.moments, sums, features, feature)
        top, penalty, function = _find_best_table(
            rule, work.moments, counts, tables, table_count, projections.of_tables[entry]
        )
        knots = tables[LINEAR]
        knot_score, is_hinge, knot, side = _find_best_knot(
            rule, sums[feature], counts, knots, projections.of_knots[entry]
        )
        has_knot = _exceeds_score(knot_score, top)
        if has_knot:
            top, penalty = knot_score, _HINGE_PENALTY if is_hinge else _get_step_penalty(bin_count)
        scores[feature] = top
        for index in range(MAX_BINS if feature == stop - 1 else 0):
            if index >= bin_count:
                work.best_table[index] = 0.0
            elif not has_knot:
                work.best_table[index] = tables[function, index]
            else:
                hinge = max(side * (knots[knot] - knots[index]), 0.0)
                work.best_table[index] = hinge if is_hinge else side * (knot - index) > 0
    return penalty


@inline
def _reset_entry(
    projections: Projections, entry: int, features: Features, feature: int, rows: Ints, column: Floats
) -> None:
    counts, codes = projections.row_counts[entry], features.codes[feature]
    for function in range(TABLE_COUNT):
        projections.of_tables[entry, function] = 0.0
    for index in range(features.bin_counts[feature]):
        _store_lanes(_ZEROS, projections.of_knots, entry, index)
        counts[index] = 0
    for index in range(rows.size):
        counts[codes[rows[index]]] += column[index] != 0


@inline
def _add_projections(
    projections: Projections,
    offset: int,
    features: Features,
    span: tuple[int, int],
    vectors: Floats,
    rows: Ints,
    work: Workspace,
) -> None:
    """For features whose entries have the same vector count."""
    last, coordinates, moments, column = len(vectors) - 1, work.coordinates, work.moments, work.column
    for first in range(projections.vector_counts[offset + span[0]], last + 1, _LANE_COUNT):
        a, b, c = vectors[first], vectors[min(first + 1, last)], vectors[min(first + 2, last)]
        d, summands = vectors[min(first + 3, last)], work.summands
        has_b, has_c, has_d = 1.0 * (first < last), 1.0 * (first + 1 < last), 1.0 * (first + 2 < last)
        for index in range(rows.size):
            row, value = rows[index], column[index]
            summands[index, 0], summands[index, 1] = value * a[row], has_b * value * b[row]
            summands[index, 2], summands[index, 3] = has_c * value * c[row], has_d * value * d[row]
        _sum_by_bin(rows, work.summands, features, span, coordinates)
        for feature in range(span[0], span[1]):
            for function in range(_compute_moments(moments, coordinates, features, feature)):
                projections.of_tables[offset + feature, function] += _sum_squares(_load_lanes(moments, function, 0))
            # Sweep from each end. A hinge's coordinates follow from the step's, as its knot moves by one gap.
            knots, of_knots = features.tables[feature, LINEAR], projections.of_knots
            left = left_hinge = right = right_hinge = _ZEROS
            last_bin = features.bin_counts[feature] - 1
            for position in range(last_bin):
                left = _add_multiple(left, 1.0, _load_lanes(coordinates, feature, position))
                right = _add_multiple(right, 1.0, _load_lanes(coordinates, feature, last_bin - position))
                left_hinge = _add_multiple(left_hinge, _get_gap(knots, position), left)
                right_hinge = _add_multiple(right_hinge, _get_gap(knots, last_bin - 1 - position), right)
                squares = _sum_squares(left), _sum_squares(left_hinge), _sum_squares(right), _sum_squares(right_hinge)
                _accumulate_lanes(squares, of_knots, offset + feature, position)
    for feature in range(span[0], span[1]):
        projections.vector_counts[offset + feature] = len(vectors)


@inline
def _get_gap(knots: Floats, lower: int) -> float:
    return knots[np.uint64(lower + 1)] - knots[np.uint64(lower)]


@inline
def _get_step_penalty(bin_count: int) -> float:
    return _STEP_PENALTY * min((bin_count - 2) / 8, 1.0)


@inline
def _find_best_table(
    rule: ScoreRule, moments: Floats, counts: Ints, tables: Floats, table_count: int, explained: Floats
) -> tuple[float, float, int]:
    """The score, the penalty and the index of the best of the first `table_count` tables."""
    top, top_penalty, top_function = -math.inf, 0.0, 0
    for function in range(table_count):
        penalty, support = _CURVE_PENALTY * (function > LINEAR), math.inf
        if function >= SMOOTH_FUNCTION_COUNT:
            penalty, support = _STEP_PENALTY + _PENALTY_PER_LEVEL * counts.size, 0.0
            for index in range(counts.size):
                support += tables[function, index] * counts[index]
        first, second = _load_lanes(moments, function, 0), _load_lanes(moments, function, 1)
        new = second[_NORM] - explained[function]
        score = _score_candidate(rule, first[_OUTCOME], first[_IMBALANCE], new, second[_NORM], second[_VARIANCE])
        if _exceeds_score(score - penalty, top) and support >= _MIN_SUPPORT:
            top, top_penalty, top_function = score - penalty, penalty, function
    return top, top_penalty, top_function


@inline
def _find_best_knot(
    rule: ScoreRule, sums: Floats, counts: Ints, knots: Floats, explained: Floats
) -> tuple[float, bool, int, int]:
    """Of the best step or hinge: the score, whether it is a hinge, the knot and the side."""
    last_bin, step_penalty, top, support = counts.size - 1, _get_step_penalty(counts.size), (-math.inf, False, 0, 0), 0
    for position in range(counts.size):
        support += counts[position]
    for is_right in range(2):
        # The sums of the step, and those weighted by the hinge and by its square.
        step = first = second = _ZEROS
        count = 0
        for position in range(last_bin):
            lower = last_bin - 1 - position if is_right else position
            gap = _get_gap(knots, lower)
            count += counts[np.uint64(lower + is_right)]
            step = _add_multiple(step, 1.0, _load_row(sums, np.uint64(lower + is_right)))
            second = _add_multiple(_add_multiple(second, 2 * gap, first), gap * gap, step)
            first = _add_multiple(first, gap, step)
            if min(count, support - count) < _MIN_SUPPORT:
                continue
            knot, side = lower + 1 - is_right, 1 - 2 * is_right
            new = step[_NORM] - explained[position, np.uint64(2 * is_right)]
            score = _score_candidate(rule, step[_OUTCOME], step[_IMBALANCE], new, step[_NORM], step[_VARIANCE])
            if score > top[0] and _exceeds_score(score - step_penalty, top[0]):
                top = score - step_penalty, False, knot, side
            new = second[_NORM] - explained[position, np.uint64(2 * is_right + 1)]
            score = _score_candidate(rule, first[_OUTCOME], first[_IMBALANCE], new, second[_NORM], second[_VARIANCE])
            if score > top[0] and _exceeds_score(score - _HINGE_PENALTY, top[0]) and count >= 2 * _MIN_SUPPORT:
                top = score - _HINGE_PENALTY, True, knot, side
    return top
