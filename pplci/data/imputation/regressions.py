"""The conditional models of one column given others, with parameters drawn from their approximate posterior."""

from itertools import compress

import numpy as np
from scipy.special import expit

from pplci.arrays import Floats, Ints, Mask
from pplci.data.imputation.columns import DiscreteColumn, NumericColumn
from pplci.data.imputation.design import Design
from pplci.data.imputation.logistic import fit_logistic
from pplci.data.imputation.residuals import ResidualDistribution

_PRIOR_VARIANCE = 6.0
"""Of a coefficient, in log odds or in standard deviations of the target. It matters only where the data say little."""
_RELATIVE_SCALE_BOUNDS = (0.4, 2.5)
"""A residual that moves between rows is multiplied by a ratio of scales. Unbounded ratios let a chain diverge."""
_MIN_VARIANCE = 1e-8
_MIN_FIXED_EFFECT_ROWS = 10


class _Regression:
    """A linear predictor for each output, in some `features` of `design`, with a random intercept for each grouping."""

    def __init__(self, design: Design, is_predictor: Mask, features: Ints, is_fitted: Mask, output_count: int) -> None:
        """`is_predictor`, `(column,)`, selects the groupings. `is_fitted` is `(row,)`."""
        self._design, self._is_fitted = design, is_fitted
        self._features = features
        groupings = [
            column
            for column in compress(design.columns, is_predictor)
            if isinstance(column, DiscreteColumn) and column.is_grouping
        ]
        self._groupings = [column.values for column in groupings]
        # A level of a category or a regime may be the cause, whose effect must not be shrunk to the other levels'.
        self._min_prior_variances = [
            np.where(np.bincount(column.values, is_fitted) >= _MIN_FIXED_EFFECT_ROWS, float(not column.is_cluster), 0.0)
            + _MIN_VARIANCE
            for column in groupings
        ]
        self._intercepts = [np.zeros((codes.max() + 1, output_count)) for codes in self._groupings]
        self.coefficients = np.zeros((design.matrix.shape[1], output_count))
        """`(feature, output)`: the current draw. It is 0 for features that are not used."""

    def predict(self, rows: Ints | slice, block: Floats | None = None) -> Floats:
        """`(row, output)`. `block` is those rows of the design matrix, if the caller has them."""
        predictors = (self._design.matrix[rows] if block is None else block) @ self.coefficients
        for codes, intercepts in zip(self._groupings, self._intercepts, strict=True):
            predictors += intercepts[codes[rows]]
        return predictors

    def _sum_intercepts(self, output: int) -> Floats | float:
        pairs = zip(self._groupings, self._intercepts, strict=True)
        return sum((intercepts[codes, output] for codes, intercepts in pairs), 0.0)

    def _draw_intercepts(self, output: int, scores: Floats, information: Floats, rng: np.random.Generator) -> None:
        """`scores` and `information`, `(row,)`, are the log-likelihood's derivatives in the current predictor."""
        for codes, all_intercepts, min_variances in zip(
            self._groupings, self._intercepts, self._min_prior_variances, strict=True
        ):
            intercepts = all_intercepts[:, output]
            precisions = np.bincount(codes, information, len(intercepts))
            totals = np.bincount(codes, scores, len(intercepts)) + precisions * intercepts
            inverse_precisions = np.divide(1, precisions, out=np.zeros(len(totals)), where=precisions > _MIN_VARIANCE)
            statistics = totals**2 * inverse_precisions
            # The moment estimate of DerSimonian and Laird.
            level_count = np.count_nonzero(inverse_precisions)
            variance = max(statistics.sum() - level_count, np.sqrt(level_count)) / (precisions.sum() + _MIN_VARIANCE)
            variances = 1 / (precisions + 1 / np.maximum(variance, min_variances))
            drawn = variances * totals + np.sqrt(variances) * rng.standard_normal(len(totals))
            scores = scores - information * (drawn - intercepts)[codes]
            intercepts[:] = drawn


class LocationScaleRegression(_Regression):
    """Output 0 is the mean of the z-score, and output 1 its relative scale. The residual distribution is empirical."""

    def __init__(
        self, design: Design, column: NumericColumn, is_predictor: Mask, features: Ints, is_fitted: Mask
    ) -> None:
        super().__init__(design, is_predictor, features, is_fitted, 2)
        self.column, self._variance = column, 0.1
        self._fitted_rows, self._excluded_rows = np.flatnonzero(is_fitted), np.flatnonzero(~is_fitted)

    def draw_parameters(self, rng: np.random.Generator) -> None:
        matrix, features, is_fitted = self._design.matrix, self._features, self._is_fitted
        row_count, feature_count = len(self._fitted_rows), len(features)
        df = max(row_count - feature_count, 2)
        excluded, penalty = matrix[self._excluded_rows], self._variance / _PRIOR_VARIANCE + _MIN_VARIANCE * row_count
        gram = (self._design.gram - excluded.T @ excluded)[features][:, features]
        inverse = np.zeros_like(self._design.gram)
        inverse[features[:, None], features] = np.linalg.inv(gram + penalty * np.eye(feature_count))

        targets = self.column.standardize(self.column.values)
        offsets = self._sum_intercepts(0)
        estimate = inverse @ (((targets - offsets) * is_fitted) @ matrix)
        means = matrix @ estimate + offsets
        residuals = (targets - means) * is_fitted
        self._variance = max(float(residuals @ residuals) / df, _MIN_VARIANCE)

        # Regress the winsorized absolute residuals, and shrink the slopes to 0 unless their F statistic is large.
        deviations = np.minimum(np.abs(residuals), 3 * np.sqrt(self._variance))
        deviations = (deviations / (deviations.sum() / row_count + _MIN_VARIANCE) - 1) * is_fitted
        products = deviations @ matrix
        scale_coefficients = inverse @ products
        explained = scale_coefficients @ products + _MIN_VARIANCE
        expected = (deviations @ deviations - explained) / df * (feature_count + 3 * np.sqrt(2 * feature_count))
        scale_coefficients *= np.clip(1 - expected / explained, 0, 1)
        scale_coefficients[0] += 1
        scales = np.clip(matrix @ scale_coefficients, *_RELATIVE_SCALE_BOUNDS)
        standardized = residuals / scales
        # A chi-square draw makes the error variance a posterior draw, and undoes the shrinkage of fitted residuals.
        inflation_factor = np.sqrt(row_count / rng.chisquare(df))
        standard_deviations = scales * max(
            np.sqrt(standardized @ standardized / row_count) * inflation_factor, _MIN_VARIANCE
        )

        # Perturbing the score gives the coefficients their heteroskedasticity-robust covariance.
        perturbation = (standard_deviations * is_fitted * rng.standard_normal(len(targets))) @ matrix
        perturbation += np.sqrt(penalty * self._variance) * rng.standard_normal(len(inverse))
        self.coefficients = np.column_stack((estimate + inverse @ perturbation, scale_coefficients))
        if self._groupings:
            information = is_fitted / standard_deviations**2
            self._draw_intercepts(
                0, information * (targets - offsets - matrix @ self.coefficients[:, 0]), information, rng
            )
        rows = self._fitted_rows
        self._residuals = ResidualDistribution(means[rows], standardized[rows] * inflation_factor)

    def draw_values(self, rows: Ints, count: int, rng: np.random.Generator) -> Floats:
        """`(row, count)`: independent draws in the column's support."""
        column = self.column
        means, scales = self.predict(rows).T
        donors, residuals = self._residuals.draw_residuals(means, count, rng)
        scores = means[:, None] + np.clip(scales, *_RELATIVE_SCALE_BOUNDS)[:, None] * residuals
        values = column.round_to_support(column.mean + column.standard_deviation * scores, rng)
        # A shifted residual would miss a point mass, so a donor at one gives its value: predictive mean matching.
        donor_values = column.values[self._fitted_rows[donors]]
        return np.where(np.isin(donor_values, column.point_masses), donor_values, values)

    def build_lattice(self, rows: Ints, values: Floats, count: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """`(row, count)`: equally spaced points that have `values` at a random index, and their log densities."""
        column = self.column
        means, scales = self.predict(rows).T[..., None]
        scales = np.clip(scales, *_RELATIVE_SCALE_BOUNDS)
        spacings = np.sqrt(self._residuals.variance) * scales * rng.uniform(0.05, 0.7, scales.shape)
        steps = np.arange(count) - rng.integers(count, size=scales.shape)
        lattice = values[:, None] + column.standard_deviation * spacings * steps
        log_densities = self._residuals.compute_log_density((column.standardize(lattice) - means) / scales)
        return lattice, np.where(lattice == lattice.clip(*column.bounds), log_densities, -np.inf)

    def compute_log_likelihood(self, rows: Ints, predictors: Floats) -> Floats:
        """`(row, candidate)`, up to a constant, of the current values. `predictors` is `(output, row, candidate)`."""
        scales = np.clip(predictors[1], *_RELATIVE_SCALE_BOUNDS)
        residuals = (self.column.standardize(self.column.values[rows])[:, None] - predictors[0]) / scales
        return self._residuals.compute_log_density(residuals) - np.log(scales)


class MultinomialRegression(_Regression):
    """Output k is the logit of level k. With two levels, that of level 0 stays 0, which is logistic regression.

    With more levels none is the reference, since draws for one level at a time would then converge slowly.
    """

    def __init__(
        self, design: Design, column: DiscreteColumn, is_predictor: Mask, features: Ints, is_fitted: Mask
    ) -> None:
        super().__init__(design, is_predictor, features, is_fitted, len(column.levels))
        self.column = column
        self._modes = np.zeros((len(self._features), len(column.levels)))

    def draw_parameters(self, rng: np.random.Generator) -> None:
        """Draw each level's coefficients given the other levels', from the Laplace approximation."""
        rows = np.flatnonzero(self._is_fitted)
        matrix, predictors = self._design.select_block(rows, self._features), self.predict(slice(None))[rows].T
        for output in range(len(predictors) <= 2, len(predictors)):
            other_predictors = np.delete(predictors, output, axis=0)
            baseline = _compute_log_sum_exp(other_predictors)
            offsets = np.broadcast_to(self._sum_intercepts(output), self._is_fitted.shape)[rows] - baseline
            is_level = self.column.values[rows] == output
            self._modes[:, output], information = fit_logistic(
                matrix, is_level, offsets, self._modes[:, output], _PRIOR_VARIANCE
            )
            perturbation = np.linalg.solve(np.linalg.cholesky(information).T, rng.standard_normal(len(information)))
            log_odds, shifts = matrix @ self._modes[:, output] + offsets, matrix @ perturbation
            # By Jensen's inequality a normal draw inflates a rare level. Restore its total probability to first order.
            probabilities = expit(log_odds)
            total = np.clip(probabilities @ (1 + (1 - probabilities) * shifts), 0.25, len(rows) - 0.25)
            for _ in range(3):
                probabilities = expit(log_odds + shifts)
                step = np.clip(
                    (total - probabilities.sum()) / (probabilities @ (1 - probabilities) + _MIN_VARIANCE), -2, 2
                )
                perturbation[0] += step
                shifts += step
            self.coefficients[self._features, output] = self._modes[:, output] + perturbation
            predictors[output] = log_odds + shifts + baseline
            if self._groupings:
                probabilities = expit(log_odds + shifts)
                scores, weights = np.zeros((2, len(self._is_fitted)))
                scores[rows], weights[rows] = is_level - probabilities, probabilities * (1 - probabilities)
                self._draw_intercepts(output, scores, weights, rng)
                predictors[output] = self.predict(slice(None))[rows, output]

    def compute_log_likelihood(self, rows: Ints, predictors: Floats) -> Floats:
        """`(row, candidate)`, of the current values. `predictors` is `(output, row, candidate)`."""
        return predictors[self.column.values[rows], np.arange(len(rows))] - _compute_log_sum_exp(predictors)


def _compute_log_sum_exp(logits: Floats) -> Floats:
    """Over the first axis."""
    maximum = logits.max(axis=0)
    return maximum + np.log(np.exp(logits - maximum).sum(axis=0))
