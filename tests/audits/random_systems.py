"""Random observational studies, each determined by a seed, with the true value of its estimand in the population.

`generate_study(draw_design(seed))` gives the study. Dependence within clusters enters through Gaussian copulas, so it
changes neither the propensity score nor the true effect.
"""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit, ndtr, softmax

from tests.audits.random_designs import ADDITIVE_OUTCOMES, BINARY_OUTCOMES
from tests.audits.random_functions import CovariateDistribution, FunctionFamily, draw_clustered_normal, draw_signed
from tests.audits.scenarios import DIRECT_EDGE, Scenario

LOGIT_DEVIATIONS = {"randomized": (0, 0), "good": (0.3, 0.8), "moderate": (0.8, 1.4), "poor": (1.4, 2.2)}
"""The range of the standard deviation of a categorical cause's log odds."""
EXPLAINED_SHARES = {"randomized": (0, 0), "good": (0.05, 0.2), "moderate": (0.2, 0.5), "poor": (0.5, 0.75)}
"""The range of the share of a numeric cause's latent variance that the covariates explain."""
ARM_LABELS = np.array(["usual care", "drug", "surgery"])
MIN_EXPECTED_EVENT_COUNT = 20
MONTE_CARLO_BATCH_SIZE = 10_000
MONTE_CARLO_TOLERANCE = 0.1
"""The largest Monte Carlo standard error of a true effect, as a fraction of an oracle's standard error."""
RESPONSES = (
    lambda dose: dose,
    lambda dose: np.tanh(1.5 * dose),
    lambda dose: 0.5 * dose + 0.4 * dose**2,
    lambda dose: np.maximum(dose, 0) * 1.5,
    lambda dose: np.sin(1.3 * dose),
)
SCALE_TRANSFORMS = {
    "difference": (lambda means: means, np.ones_like),
    "ratio": (np.log, np.reciprocal),
    "odds-ratio": (logit, lambda means: 1 / (means * (1 - means))),
}
"""The function of each arm's mean whose difference is the effect, or its logarithm; and the derivative."""


def limit_softly(values, limit):
    return limit * np.tanh(values / limit)


class CategoricalCause:
    """Two or three arms, from a multinomial logit. `contrast` holds the codes of the compared arms."""

    def __init__(self, rng, design, family):
        arm_count = 2 if design.cause == "binary" else 3
        self.scores = [family.draw_function(rng) for _ in range(arm_count - 1)]
        self.deviation = rng.uniform(*LOGIT_DEVIATIONS[design.overlap])
        self.intercepts = rng.uniform(-1.7, 0.5, 1) if arm_count == 2 else rng.uniform(-0.7, 0.3, 2)
        self.exposures = np.array([0, 1, rng.uniform(-1, 2)])
        self.contrast = (0, 1) if arm_count == 2 else tuple(rng.permutation(3)[:2])

    def compute_probabilities(self, covariates):
        """`(arm, row)`."""
        scores = limit_softly(self.deviation * np.array([score(covariates) for score in self.scores]), 8)
        return softmax(np.vstack([np.zeros_like(scores[0]), scores + self.intercepts[:, None]]), axis=0)

    def compute_values(self, covariates, errors):
        return (ndtr(errors) > self.compute_probabilities(covariates).cumsum(axis=0)[:-1]).sum(axis=0)

    def compute_exposure(self, values):
        return self.exposures[values]


class NumericCause:
    """A normal, skewed, bounded or five-valued dose. For a slope, the exposure is the dose itself."""

    def __init__(self, rng, design, family):
        self.score, self.explained_share = family.draw_function(rng), rng.uniform(*EXPLAINED_SHARES[design.overlap])
        self.heteroskedasticity = rng.choice([0, 0.3]) * (design.overlap != "randomized")
        transforms = [ndtr, lambda latent: np.rint(4 * ndtr(latent)) / 4]
        # A risk or a rate can be linear only in a bounded dose.
        if design.cause == "contrast" or design.outcome in ADDITIVE_OUTCOMES:
            transforms += 2 * [lambda latent: latent / 2, lambda latent: np.exp(limit_softly(latent, 5) / 2)]
        self.transform = rng.choice(transforms)
        self.response, self.contrast = None, (0.0, 1.0)
        if design.cause == "contrast":
            calibration = family.distribution.calibration
            doses = self.compute_values(calibration, rng.normal(size=len(calibration.site)))
            probabilities = [rng.uniform(0.1, 0.25), rng.uniform(0.75, 0.9)]
            self.contrast = tuple(np.quantile(doses, probabilities, method="nearest").tolist())
            response, mean, deviation = rng.choice(RESPONSES), doses.mean(), doses.std()
            self.response = lambda values: response(limit_softly((values - mean) / deviation, 5)) / 2

    def compute_values(self, covariates, errors):
        score = limit_softly(self.score(covariates), 6)
        errors = errors * (1 + self.heteroskedasticity * np.tanh(score))
        return self.transform(np.sqrt(self.explained_share) * score + np.sqrt(1 - self.explained_share) * errors)

    def compute_exposure(self, values):
        return values if self.response is None else self.response(values)


class Outcome:
    """The conditional mean is an inverse link of intercept + baseline(z) + exposure * (effect + modifier(z))."""

    def __init__(self, rng, design, family):
        self.kind, self.is_linear_in_exposure = design.outcome, design.cause == "slope"
        self.baseline, self.modifier = family.draw_function(rng), family.draw_function(rng, max_linear_count=3)
        self.effect = draw_signed(rng, 0.1, 0.8) * (rng.random() < 0.9)
        self.modifier_deviation = rng.uniform(0.15, 0.6) * design.modified
        self.dispersion = rng.uniform(0.4, 0.9)
        if self.kind in ADDITIVE_OUTCOMES:
            self.inverse_link, self.baseline_deviation, mean = (
                lambda index: index,
                rng.uniform(0.5, 1.6),
                rng.normal(0, 3),
            )
        elif self.kind in BINARY_OUTCOMES:
            self.inverse_link, self.baseline_deviation = expit, rng.uniform(0.5, 1.3)
            rare_risk = max(rng.uniform(0.01, 0.05), MIN_EXPECTED_EVENT_COUNT / design.row_count)
            mean = rng.uniform(0.12, 0.55) if self.kind == "binary" else rare_risk
        else:
            self.inverse_link, self.baseline_deviation = (
                lambda index: np.exp(0.6 * limit_softly(index, 6)),
                rng.uniform(0.5, 1.1),
            )
            mean = rng.uniform(0.5, 4)
        calibration = self.baseline_deviation * self.baseline(family.distribution.calibration)
        self.intercept = brentq(lambda intercept: self.inverse_link(intercept + calibration).mean() - mean, -50, 50)

    def compute_means(self, covariates, exposure):
        """E[y | covariates, exposure], for an `exposure` that broadcasts against `(row,)`."""
        index = self.intercept + self.baseline_deviation * self.baseline(covariates)
        effect = self.effect + self.modifier_deviation * self.modifier(covariates)
        if self.is_linear_in_exposure:
            return (1 - exposure) * self.inverse_link(index) + exposure * self.inverse_link(index + effect)
        return self.inverse_link(index + exposure * effect)

    def draw_values(self, rng, covariates, exposure, errors):
        """Draw outcomes whose conditional mean is `compute_means`, from standard normal `errors`."""
        means = self.compute_means(covariates, exposure)
        lognormal = np.exp(self.dispersion * errors - self.dispersion**2 / 2)
        match self.kind:
            case "continuous":
                return means + errors
            case "heteroskedastic":
                return means + errors * np.exp(0.5 * np.tanh(self.baseline(covariates)) + 0.4 * np.tanh(exposure))
            case "skewed":
                return means + (lognormal - 1) / np.sqrt(np.expm1(self.dispersion**2))
            case "count":
                return rng.poisson(means * lognormal)
            case "zero-inflated":
                nonzero_probability = expit(0.7 * np.tanh(self.baseline(covariates)) - self.dispersion + 0.4)
                amounts = means / nonzero_probability * rng.gamma(2, 0.5, len(means))
                return amounts * (ndtr(errors) < nonzero_probability)
            case _:
                return 1 * (ndtr(errors) < means)


class System:
    """The population of a `Design`."""

    def __init__(self, design):
        rng, self.design = np.random.default_rng([design.seed, *b"system"]), design
        self.distribution = CovariateDistribution(rng, design.covariate_count, design.level_count)
        family = FunctionFamily(rng, self.distribution, design.nonlinearity)
        self.cause = (NumericCause if design.cause in ("slope", "contrast") else CategoricalCause)(rng, design, family)
        self.outcome = Outcome(rng, design, family)
        self.cause_correlation, self.outcome_correlation = rng.uniform(0.05, [0.5, 0.3])

    def draw_rows(self, rng, cluster):
        """Return the covariates, the cause, the outcome and its conditional mean, for each entry of `cluster`."""
        covariates = self.distribution.draw_rows(rng, cluster)
        x = self.cause.compute_values(covariates, draw_clustered_normal(rng, cluster, self.cause_correlation))
        exposure, errors = self.cause.compute_exposure(x), draw_clustered_normal(rng, cluster, self.outcome_correlation)
        y = self.outcome.draw_values(rng, covariates, exposure, errors)
        return covariates, x, y, self.outcome.compute_means(covariates, exposure)

    def compute_population_weights(self, covariates):
        if self.design.estimand == "ate":
            return np.ones(len(covariates.site))
        untreated, treated = self.cause.compute_probabilities(covariates)
        return {"att": treated, "atc": untreated, "overlap": treated * untreated}[self.design.estimand]

    def integrate_effect(self, rng, noise_variance):
        """Return the true effect, and the derivative of each arm's transformed mean, `(2,)`, by Monte Carlo.

        The oracle's variance, which sets the tolerance, is that of averaging the true conditional effects over the
        sample, plus `noise_variance`, the variance that the outcome's errors give an unadjusted difference.
        """
        exposures = self.cause.compute_exposure(np.array(self.cause.contrast))[:, None]
        transform, differentiate = SCALE_TRANSFORMS[self.design.scale]
        sums, moments, draw_count = np.zeros(3), np.zeros((3, 3)), 0
        while True:
            covariates = self.distribution.draw_rows(rng, np.arange(MONTE_CARLO_BATCH_SIZE))
            weights = self.compute_population_weights(covariates)
            terms = np.vstack([weights * self.outcome.compute_means(covariates, exposures), weights])
            sums, moments, draw_count = sums + terms.sum(axis=1), moments + terms @ terms.T, draw_count + len(weights)
            means = sums[:2] / sums[2]
            derivatives = differentiate(means)
            signed_derivatives = derivatives * [-1, 1]
            gradient = np.r_[signed_derivatives, -signed_derivatives @ means] * draw_count / sums[2]
            variance = gradient @ moments @ gradient / draw_count
            oracle_variance = variance / self.design.row_count + derivatives.min() ** 2 * noise_variance
            if variance / draw_count <= MONTE_CARLO_TOLERANCE**2 * oracle_variance:
                effect = np.diff(transform(means)).item()
                return (effect if self.design.scale == "difference" else np.exp(effect)), derivatives


def draw_clusters(rng, design):
    """Return each row's cluster, `(row,)`: at least 20 of unequal sizes, or one for each row."""
    if not design.clustered:
        return np.arange(design.row_count)
    weights = rng.lognormal(0, 0.5, max(20, int(design.row_count / rng.uniform(4, 40))))
    return rng.choice(len(weights), design.row_count, p=weights / weights.sum())


def compute_least_squares_error(covariates, regressors, y, cluster):
    """Return the cluster-robust standard error of the coefficient of `regressors[0]`, with site fixed effects."""
    columns = np.vstack([y, regressors, covariates.standardized])
    level_sizes = np.bincount(covariates.site)
    level_means = np.array([np.bincount(covariates.site, column) for column in columns]) / level_sizes.clip(1)
    columns = (columns - level_means[:, covariates.site]).T
    targets, controls = columns[:, :2], columns[:, 2:]
    y_residuals, x_residuals = (targets - controls @ np.linalg.lstsq(controls, targets)[0]).T
    weights = x_residuals / (x_residuals @ x_residuals)
    scores = np.bincount(cluster, weights * (y_residuals - (weights @ y_residuals) * x_residuals))
    residual_degrees = len(y) - np.count_nonzero(level_sizes) - columns.shape[1] + 1
    return np.sqrt(scores @ scores * len(y) / residual_degrees)


def generate_study(design):
    """Return the `Scenario` of `design`."""
    system, rng = System(design), np.random.default_rng([design.seed, *b"sample"])
    cluster = draw_clusters(rng, design)
    covariates, x, y, means = system.draw_rows(rng, cluster)
    reference, comparison = system.cause.contrast
    if design.cause == "three-arm":
        regressors = np.array([x == comparison, (x != comparison) & (x != reference)], dtype=float)
    else:
        regressors = x[None] / (comparison - reference)
    truth, derivatives = system.integrate_effect(rng, np.var(y - means) / (len(y) * regressors[0].var()))

    frame = system.distribution.build_frame(covariates)
    dataset_options = {"covariates": list(frame)}
    effect_options = {"estimand": design.estimand, "scale": design.scale}
    frame = frame.assign(x=ARM_LABELS[x] if design.cause == "three-arm" else x, y=y)
    if design.clustered:
        frame["cluster"], dataset_options["cluster"] = cluster, "cluster"
    if design.cause == "three-arm":
        effect_options["contrast"] = tuple(ARM_LABELS[[reference, comparison]].tolist())
    elif design.cause == "contrast":
        effect_options["contrast"] = system.cause.contrast
    standard_error = derivatives.mean() * compute_least_squares_error(covariates, regressors, y, cluster)
    return Scenario(frame, truth, dataset_options, DIRECT_EDGE, effect_options, standard_error)
