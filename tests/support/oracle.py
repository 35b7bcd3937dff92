"""Slow, direct answers: every order is enumerated on raw rows, and constraints go to SciPy's SLSQP."""

import itertools

import numpy as np
from scipy import optimize, stats


class Rows:
    def __init__(self, frame, intercept=True):
        self.names = [name for name in frame if name != "do"]
        self.values = frame[self.names].to_numpy()
        labels = frame["do"] if "do" in frame else [""] * len(frame)
        self.hit = np.array([[name in label.split(";") for name in self.names] for label in labels])
        self.size, self.intercept = len(self.names), intercept
        self.counts = (~self.hit).sum(axis=0)

    def build_design(self, rows, columns):
        return np.column_stack([np.ones((rows.sum(), int(self.intercept))), self.values[rows][:, list(columns)]])

    def fit_regression(self, node, parents):
        rows = ~self.hit[:, node]
        design = self.build_design(rows, parents)
        coefficients = np.linalg.lstsq(design, self.values[rows, node])[0]
        return coefficients, ((self.values[rows, node] - design @ coefficients) ** 2).sum()

    def compute_rss_deviance(self, rss, equal):
        if equal:
            return self.counts.sum() * (np.log(2 * np.pi * np.sum(rss) / self.counts.sum()) + 1)
        return (self.counts * (np.log(2 * np.pi * np.array(rss) / self.counts) + 1)).sum()

    def compute_graph_deviance(self, graph, equal):
        return self.compute_rss_deviance(
            [self.fit_regression(node, parents)[1] for node, parents in enumerate(graph)], equal
        )


def enumerate_graphs(size, permitted=lambda order: True, forbidden=()):
    """The parents of each node, for every permitted order."""
    return [
        [tuple(a for a in order[: order.index(k)] if (a, k) not in forbidden) for k in range(size)]
        for order in itertools.permutations(range(size))
        if permitted(order)
    ]


def build_weight_matrix(graph, vector):
    weights, edges = (
        np.zeros((len(graph), len(graph))),
        [(a, k) for k, parents in enumerate(graph) for a in parents],
    )
    weights[tuple(np.array(edges).T)] = vector
    return weights


def has_path(graph, cause, outcome):
    return cause == outcome or any(has_path(graph, cause, parent) for parent in graph[outcome])


def find_extreme_effects(compute_deviance, start, graph, cause, outcome, limit, starts=1):
    """The least and greatest total effect among edge weights whose `compute_deviance` is at most `limit`.

    For a joint effect, `cause` maps each cause to its change.
    """
    rng, endpoints = np.random.default_rng(0), []
    shifts = cause if isinstance(cause, dict) else {cause: 1.0}

    def compute_effect(vector):
        weights = build_weight_matrix(graph, vector)
        weights[:, list(shifts)] = 0.0
        effects = sum(np.linalg.matrix_power(weights, length)[:, outcome] for length in range(1, len(graph)))
        return sum(shift * effects[node] for node, shift in shifts.items())

    def optimize_effect(sign, attempt):
        perturbation = rng.normal(0, 1 if attempt else 0.01, len(start)) * (rng.random(len(start)) < 0.5)
        while compute_deviance(start + perturbation) > limit + 1:
            perturbation *= 0.8
        return optimize.minimize(
            lambda vector: sign * compute_effect(vector),
            start + perturbation,
            jac="3-point",
            constraints={"type": "ineq", "fun": lambda vector: (limit - compute_deviance(vector)) / 10},
            bounds=[(-1000, 1000)] * len(start),
            method="SLSQP",
            options={"ftol": 1e-12, "maxiter": 500},
        )

    for sign in (1, -1):
        # SLSQP sometimes diverges, so only runs that end on the constraint count.
        runs = (optimize_effect(sign, attempt) for attempt in range(starts + 100))
        converged = (run.fun for run in runs if run.success and abs(compute_deviance(run.x) - limit) < 1e-6)
        endpoints.append(sign * min(itertools.islice(converged, starts)))
    return endpoints


def compute_profile_interval(rows, graph, cause, outcome, limit, equal, starts=1):
    selected = [rows.values[~rows.hit[:, node]] for node in range(rows.size)]
    scatters = [(x - x.mean(axis=0) * rows.intercept).T @ (x - x.mean(axis=0) * rows.intercept) for x in selected]

    def compute_deviance(vector):
        residual = np.eye(rows.size) - build_weight_matrix(graph, vector)
        return rows.compute_rss_deviance(
            [residual[:, k] @ scatters[k] @ residual[:, k] for k in range(rows.size)], equal
        )

    start = np.concatenate(
        [rows.fit_regression(k, parents)[0][int(rows.intercept) :] for k, parents in enumerate(graph)]
    )
    return find_extreme_effects(compute_deviance, start, graph, cause, outcome, limit, starts)


def merge_intervals(intervals):
    merged = []
    for low, high in sorted(map(tuple, intervals)):
        if merged and low <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], high)
        else:
            merged.append([low, high])
    return merged


def invert_test(rows, candidates, cause, outcome, limit, zero_limit, equal, starts=1):
    kept = [graph for graph in candidates if rows.compute_graph_deviance(graph, equal) <= limit]
    zero = any(
        rows.compute_graph_deviance(g, equal) <= zero_limit + 1e-8 for g in kept if not has_path(g, cause, outcome)
    )
    with_path = (graph for graph in kept if has_path(graph, cause, outcome))
    return merge_intervals(
        compute_profile_interval(rows, graph, cause, outcome, limit, equal, starts) for graph in with_path
    ), zero


def compute_lrt_set(frame, cause, outcome, df, candidates=None, equal=False, intercept=True, most_parents=None):
    rows = Rows(frame, intercept)
    candidates = candidates or enumerate_graphs(rows.size)
    best = min(rows.compute_graph_deviance(graph, equal) for graph in candidates)
    minimum = rows.counts.min()
    small_sample_factor = minimum / (minimum - (rows.size if most_parents is None else most_parents + 1) - 1)
    limit, zero_limit = (best + small_sample_factor * (stats.chi2.ppf(0.95, k) if k else 0) for k in (df + 1, df))
    return invert_test(rows, candidates, cause, outcome, limit, zero_limit, equal)


def compute_split_limit(frame, evaluation, candidates, equal=False, intercept=True):
    fitted, tested = Rows(frame[~evaluation], intercept), Rows(frame[evaluation], intercept)
    best = min(candidates, key=lambda graph: fitted.compute_graph_deviance(graph, equal))
    fits = [fitted.fit_regression(node, parents) for node, parents in enumerate(best)]
    rss = np.array([rss for _, rss in fits])
    variances = np.full(len(rss), rss.sum() / fitted.counts.sum()) if equal else rss / fitted.counts
    deviance = 0
    for node, (coefficients, _) in enumerate(fits):
        selected = ~tested.hit[:, node]
        mean = tested.build_design(selected, best[node]) @ coefficients
        deviance -= 2 * stats.norm.logpdf(tested.values[selected, node], mean, np.sqrt(variances[node])).sum()
    return tested, deviance + 2 * np.log(20)


def compute_split_set(frame, evaluation, cause, outcome, candidates=None, equal=False, intercept=True, starts=1):
    candidates = candidates or enumerate_graphs(frame.shape[1] - 1)
    tested, limit = compute_split_limit(frame, evaluation, candidates, equal, intercept)
    return invert_test(tested, candidates, cause, outcome, limit, limit, equal, starts)


def compute_t_interval(rows, used, cause, outcome, adjusted, alpha):
    design = rows.build_design(used, [*adjusted, cause])
    coefficients, rss, *_ = np.linalg.lstsq(design, rows.values[used, outcome])
    df = used.sum() - design.shape[1]
    error = np.sqrt(rss[0] / df * np.linalg.inv(design.T @ design)[-1, -1])
    return stats.t.interval(1 - alpha, df, coefficients[-1], error)


def compute_kurtosis_factor(rows):
    excess, weight = np.zeros((2, rows.size))
    for pattern in np.unique(rows.hit, axis=0):
        selected = (rows.hit == pattern).all(axis=1)
        count = selected.sum()
        for node in np.flatnonzero(~pattern & (count >= 2 * rows.size + 2)):
            design = np.column_stack([np.ones(count), np.delete(rows.values[selected], node, axis=1)])
            residual = rows.values[selected, node] - design @ np.linalg.lstsq(design, rows.values[selected, node])[0]
            excess[node] += count * (stats.kurtosis(residual, fisher=False) - 3 * (count - 1) / (count + 1))
            weight[node] += count
    node_count, weight = max(np.count_nonzero(weight), 1), np.maximum(weight, 1)
    expected_maximum = stats.norm.ppf((node_count - 0.375) / (node_count + 0.25), scale=np.sqrt(24 / weight))
    return max(1, 1 + (excess / weight - expected_maximum.clip(max=0.25)).max() / 2)


def compute_swap_critical_value(is_target, before, cause):
    """The 1% critical value for the pairs with a target that span two parts: `before`, the cause, and the rest."""
    part = [0 if node in before else 1 if node == cause else 2 for node in range(len(is_target))]
    pairs = sum(part[a] != part[b] and (is_target[a] or is_target[b]) for a in range(len(part)) for b in range(a))
    df = np.arange(1, pairs + 1)
    return optimize.brentq(lambda c: stats.binom.pmf(df, pairs, 0.5**0.5) @ stats.chi2.sf(c, df) - 0.01, 1e-9, 1e3)


def compute_two_stage_set(frame, cause, outcome, df, candidates=None, equal=False, intercept=True):
    rows = Rows(frame, intercept)
    candidates = candidates or enumerate_graphs(rows.size)
    deviances = np.array([rows.compute_graph_deviance(graph, equal) for graph in candidates])
    small_sample_factor = rows.counts.min() / (rows.counts.min() - rows.size - 1)
    factor, sets = compute_kurtosis_factor(rows) * small_sample_factor, set()
    for before in {frozenset(graph[cause]) for graph in candidates}:
        critical_value = (
            stats.chi2.ppf(0.99, df) if equal else compute_swap_critical_value(rows.hit.any(axis=0), before, cause)
        )
        minimum = min(value for graph, value in zip(candidates, deviances, strict=True) if set(graph[cause]) == before)
        if not df or minimum <= deviances.min() + factor * critical_value:
            sets.add(before)
    intervals = [
        compute_t_interval(
            rows,
            ~np.delete(rows.hit, [cause, *s], axis=1).any(axis=1),
            cause,
            outcome,
            s,
            0.04 if df else 0.05,
        )
        for s in sets
        if outcome not in s
    ]
    return merge_intervals(intervals), any(outcome in s for s in sets)


def compute_dual_set(frame, cause, outcome, variances, df, candidates=None):
    """From the dual likelihood itself, with the edge weights as unknowns."""
    rows = Rows(frame)
    precision, count = np.linalg.inv(np.cov(rows.values.T, bias=True)), len(frame)

    def compute_deviance(graph, vector):
        effects = np.linalg.inv(np.eye(rows.size) - build_weight_matrix(graph, vector))
        costs = np.diag(effects @ precision @ effects.T).copy()
        sharing = {"equal": slice(None), "partial": [cause, outcome], "unequal": [cause]}[variances]
        costs[sharing] = costs[sharing].mean()
        return count * np.log(costs).sum()

    fits = []
    for graph in candidates or enumerate_graphs(rows.size):
        start = np.concatenate([rows.fit_regression(node, parents)[0][1:] for node, parents in enumerate(graph)])
        solved = optimize.minimize(lambda vector, graph=graph: compute_deviance(graph, vector), start, jac="3-point")
        fits.append((graph, solved.x, solved.fun))
    best = min(value for *_, value in fits)
    limit, zero_limit = (best + (stats.chi2.ppf(0.95, k) if k else 1e-5) for k in (df + 1, df))
    intervals = [
        find_extreme_effects(
            lambda vector, graph=graph: compute_deviance(graph, vector), start, graph, cause, outcome, limit
        )
        for graph, start, value in fits
        if value <= limit and has_path(graph, cause, outcome)
    ]
    return merge_intervals(intervals), any(v <= zero_limit and not has_path(g, cause, outcome) for g, _, v in fits)
