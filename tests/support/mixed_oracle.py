"""Independent answers for unknown graphs of mixed families: enumeration over orders, in NumPy and SciPy alone."""

from functools import cache
from itertools import combinations, permutations, product

import numpy as np
from scipy import optimize, special, stats

_SHAPE_PRIORS = {"gamma": [(2.0, 50.0)], "ordinal": [(1.0, 5.0)] * 2}
_SUPPORTS = {"binary": 2, "categorical": 3, "ordinal": 4, "poisson": 16}


class NodeOracle:
    """A point holds each predictor's level and weights, then the logarithms of the scale or the shape."""

    def __init__(self, system, frame, name, parents, row_mask):
        self.system, self.frame, self.name, self.parents = system, frame, name, parents
        self.family = system.families[name]
        columns = np.reshape(self._list_columns(dict(frame.items())), (-1, len(frame)))
        self.locations, self.sds = columns.mean(axis=1), columns.std(axis=1)
        self.rows = {key: column.to_numpy()[row_mask] for key, column in frame.items()}
        self.predictor_count = 2 if self.family == "categorical" else 1
        self.coefficient_count = self.predictor_count * (1 + len(columns))
        self.size = self.coefficient_count + (self.family == "normal") + len(_SHAPE_PRIORS.get(self.family, ()))

    def _list_columns(self, values):
        is_category = {parent: self.system.families[parent] == "categorical" for parent in self.parents}
        return [
            1.0 * (values[parent] == level) if is_category[parent] else values[parent]
            for parent in self.parents
            for level in ((1, 2) if is_category[parent] else (None,))
        ]

    def _compute_arguments(self, point, values):
        """`point` is `(coordinate, ...)`, and each coordinate broadcasts against `values`."""
        columns = [
            1.0,
            *(column - mean for column, mean in zip(self._list_columns(values), self.locations, strict=True)),
        ]
        blocks = np.split(point[: self.coefficient_count], self.predictor_count)
        predictors = [sum(weight * column for weight, column in zip(block, columns, strict=True)) for block in blocks]
        return predictors, np.exp(point[self.coefficient_count :])

    def compute_log_density(self, point, values):
        (predictor, *others), shape = self._compute_arguments(point, values)
        observed = values[self.name]
        match self.family:
            case "normal":
                return -(((observed - predictor) / shape[0]) ** 2) / 2 - np.log(shape[0] * np.sqrt(2 * np.pi))
            case "binary":
                return observed * predictor - np.logaddexp(0, predictor)
            case "poisson":
                return observed * predictor - np.exp(predictor) - special.gammaln(observed + 1)
            case "gamma":
                ratio = shape[0] * observed / np.exp(predictor)
                return shape[0] * np.log(ratio) - ratio - np.log(observed) - special.gammaln(shape[0])
            case "ordinal":
                cutpoints = [-np.inf, 0, shape[0], shape[0] + shape[1], np.inf]
                upper, lower = (np.choose(np.asarray(observed, int) + offset, cutpoints) for offset in (1, 0))
                return np.log(special.expit(upper - predictor) - special.expit(lower - predictor))
        log_total = np.log(1 + np.exp(predictor) + np.exp(others[0]))
        return (observed == 1) * predictor + (observed == 2) * others[0] - log_total

    def compute_log_likelihood(self, point):
        """`point` is `(coordinate,)` or `(coordinate, draw)`."""
        return self.compute_log_density(point[..., None], self.rows).sum(axis=-1)

    def compute_log_prior(self, point):
        """The default priors, as the manual states them."""
        observed, blocks = self.rows[self.name], np.split(point[: self.coefficient_count], self.predictor_count)
        shape, spread, total = np.exp(point[self.coefficient_count :]), 2.5, 0.0
        if self.family == "normal":
            spread, rate = shape[0], 0.5 * self.frame[self.name].var(ddof=0) / 2
            total = stats.invgamma.logpdf(spread**2, (len(self.sds) + 3) / 2, scale=rate) + np.log(2 * spread**2)
        for value, (mean, sd) in zip(shape, _SHAPE_PRIORS.get(self.family, ()), strict=False):
            total = total + stats.norm.logpdf(value, mean, sd) - stats.norm.logcdf(mean / sd) + np.log(value)
        level = {
            "normal": lambda: self.frame[self.name].mean(),
            "poisson": lambda: np.log(self.frame[self.name].mean() + 0.5),
            "gamma": lambda: np.log(observed.mean()),
            "ordinal": lambda: special.logit((observed > 0).mean()),
            "categorical": lambda: np.log((observed == 1).sum() / (observed == 0).sum()),
        }.get(self.family, float)()
        for block, mean in zip(blocks, (level, 0.0), strict=False):
            total = total + stats.norm.logpdf(block[0], mean, spread)
            for weight, sd in zip(block[1:], self.sds, strict=True):
                total = total + stats.norm.logpdf(weight, 0, spread / (np.sqrt(0.5) * sd))
        return total

    def list_quadrature_points(self, point, values):
        """Return pairs of a value of the node and its probability."""
        if self.family in _SUPPORTS:
            levels = np.arange(_SUPPORTS[self.family], dtype=float)
            return [(each, np.exp(self.compute_log_density(point, values | {self.name: each}))) for each in levels]
        (predictor,), (shape,) = self._compute_arguments(point, values)
        roots, weights = (
            special.roots_hermitenorm(6) if self.family == "normal" else special.roots_genlaguerre(6, shape - 1)
        )
        points = [
            predictor + shape * root if self.family == "normal" else np.exp(predictor) * root / shape for root in roots
        ]
        return list(zip(points, weights / weights.sum(), strict=True))

    def maximize(self, with_prior=False):
        def compute_cost(point):
            return -self.compute_log_likelihood(point) - (self.compute_log_prior(point) if with_prior else 0)

        def compute_gradient(point):
            steps = 1e-5 * np.eye(self.size)
            return (compute_cost(point[:, None] + steps) - compute_cost(point[:, None] - steps)) / 2e-5

        with np.errstate(all="ignore"):
            point = optimize.minimize(compute_cost, np.zeros(self.size), jac=compute_gradient).x
        hessian = [compute_gradient(point + step) - compute_gradient(point - step) for step in 1e-3 * np.eye(self.size)]
        return point, np.linalg.inv(np.add(hessian, np.transpose(hessian)) / 4e-3)

    def estimate_log_marginal_likelihood(self, draw_count):
        """By importance sampling from a Student distribution, whose tails are heavier than the posterior's."""
        proposal = stats.multivariate_t(*self.maximize(with_prior=True), df=8, seed=0)
        points = proposal.rvs(draw_count).reshape(draw_count, -1)
        with np.errstate(all="ignore"):
            likelihoods = [self.compute_log_likelihood(batch.T) for batch in np.array_split(points, draw_count // 100)]
            log_weights = np.concatenate(likelihoods) + self.compute_log_prior(points.T) - proposal.logpdf(points)
        return special.logsumexp(np.fmax(log_weights, -np.inf)) - np.log(draw_count)


def enumerate_edge_probabilities(system, frame, targets, draw_count):
    """Return `(from, to)`, over all orders and all subsets of their edges. `targets`: each row's hard target or ""."""

    @cache
    def get_score(name, parents):
        return NodeOracle(system, frame, name, parents, targets != name).estimate_log_marginal_likelihood(draw_count)

    names, scores, graphs = system.names, [], []
    for order in permutations(names):
        pairs = list(combinations(order, 2))
        for is_present in product((False, True), repeat=len(pairs)):
            edges = {pair for pair, present in zip(pairs, is_present, strict=True) if present}
            graphs.append([[(parent, child) in edges for child in names] for parent in names])
            scores.append(
                sum(get_score(name, tuple(each for each in names if (each, name) in edges)) for name in names)
            )
    return np.tensordot(special.softmax(scores), graphs, axes=1)


def enumerate_split_set(system, frame, targets, evaluation, cause, outcome, alpha=0.05):
    """Return whether an order without a path is plausible, and each other plausible order's interval for (0, 1)."""

    @cache
    def fit_node(name, parents, is_evaluation):
        node = NodeOracle(system, frame, name, parents, (targets != name) & (evaluation == is_evaluation))
        return node, *node.maximize()

    def fit_order(order, is_evaluation):
        return [fit_node(name, tuple(sorted(order[:index])), is_evaluation) for index, name in enumerate(order)]

    def compute_maximum(order, is_evaluation):
        return sum(node.compute_log_likelihood(point) for node, point, _ in fit_order(order, is_evaluation))

    orders = list(permutations(system.names))
    best = max(orders, key=lambda order: compute_maximum(order, False))
    fits = zip(fit_order(best, True), fit_order(best, False), strict=True)
    threshold = sum(node.compute_log_likelihood(point) for (node, *_), (_, point, _) in fits) + np.log(alpha)
    has_zero, intervals = False, []
    for order in orders:
        slack, start, stop = compute_maximum(order, True) - threshold, order.index(cause), order.index(outcome)
        has_zero |= slack >= 0 and stop < start
        if slack >= 0 and start < stop:
            rows = ~np.isin(targets, order[:start])
            kept = {name: frame[name].to_numpy()[rows] for name in order[:start]}
            intervals.append(_solve_order(fit_order(order, True)[start + 1 : stop + 1], kept, cause, slack))
    return has_zero, intervals


def _solve_order(fits, kept, cause, slack):
    def convert(whitened):
        blocks = np.split(whitened, np.cumsum([node.size for node, *_ in fits])[:-1])
        return [
            point + np.linalg.cholesky(covariance) @ block
            for (_, point, covariance), block in zip(fits, blocks, strict=True)
        ]

    def compute_mean(points, values, index=0):
        node = fits[index][0]
        return sum(
            probability
            * (value if index == len(fits) - 1 else compute_mean(points, values | {node.name: value}, index + 1))
            for value, probability in node.list_quadrature_points(points[index], values)
        )

    def compute_effect(whitened):
        low, high = (np.mean(compute_mean(convert(whitened), kept | {cause: value})) for value in (0.0, 1.0))
        return high - low

    def compute_slack(whitened):
        pairs = zip(fits, convert(whitened), strict=True)
        return slack + sum(
            node.compute_log_likelihood(point) - node.compute_log_likelihood(best) for (node, best, _), point in pairs
        )

    origin = np.zeros(sum(node.size for node, *_ in fits))
    gradient = optimize.approx_fprime(origin, compute_effect)
    unit, endpoints = np.linalg.norm(gradient), []
    for sign in (-1, 1):
        result = optimize.minimize(
            lambda whitened, sign=sign: -sign * compute_effect(whitened) / unit,
            sign * gradient / unit * np.sqrt(2 * slack),
            method="SLSQP",
            constraints={"type": "ineq", "fun": compute_slack},
            tol=1e-4,
        )
        assert result.success
        endpoints.append(compute_effect(result.x))
    return endpoints
