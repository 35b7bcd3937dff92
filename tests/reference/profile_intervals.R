# The reference intervals of tests/api/test_profile_likelihood.py, for `simulate_table()` of tests/support/pymc_models.py:
#   python -c "from tests.support.pymc_models import *; simulate_table().to_csv('table.csv')"
#   Rscript tests/reference/profile_intervals.R table.csv > tests/reference/profile_intervals.csv
suppressMessages({library(MASS); library(lme4); library(survival)})
d <- read.csv(commandArgs(TRUE)[1])
cat("model,variable,low,high\n")
show <- function(model, variable, ends) cat(sprintf("%s,%s,%.7f,%.7f\n", model, variable, ends[1], ends[2]))
quiet <- function(call) suppressMessages(suppressWarnings(call))
# Where R has no profile of the full likelihood, find where `loglik` falls by the chi-square threshold.
invert <- function(loglik, range) {
  top <- optimize(loglik, range, maximum = TRUE, tol = 1e-9)
  excess <- function(value) 2 * (top$objective - loglik(value)) - qchisq(0.95, 1)
  sapply(range, function(end) uniroot(excess, sort(c(end, top$maximum)), tol = 1e-9)$root)
}

show("poisson", "slope", quiet(confint(glm(count ~ x + w, poisson, d), "x")))
show("logistic", "slope", quiet(confint(glm(binary ~ x + w, binomial, d), "x")))
show("ordinal", "slope", quiet(confint(polr(factor(rating) ~ x + w, d, Hess = TRUE), "x")))
show("gamma", "slope", invert(function(slope) {
  fit <- glm(cost ~ w + offset(slope * x), Gamma("log"), d, epsilon = 1e-12)
  shape <- gamma.shape(fit, eps.max = 1e-10, it.lim = 50)$alpha
  sum(dgamma(d$cost, shape, shape / fitted(fit), log = TRUE))
}, c(0.2, 0.8)))
show("censored", "slope", invert(function(slope) {
  survreg(Surv(censored - slope * x, censored < 1) ~ w, d, dist = "gaussian")$loglik[2]
}, c(0, 1)))
show("saturating", "half", invert(function(half) c(logLik(lm(saturating ~ I(dose / (half + dose)), d))), c(0.3, 8)))

fit <- lmer(intercepts_only ~ x + w + (1 | group), d, REML = FALSE)
ends <- quiet(confint(fit))
show("linear_mixed", "slope", ends["x", ])
show("linear_mixed", "intercept", ends["(Intercept)", ])
show("linear_mixed", "group_sd", ends[".sig01", ])
ends <- quiet(confint(glmer(grouped_binary ~ x + w + (1 | group), d, binomial, nAGQ = 25)))
show("logistic_mixed", "slope", ends["x", ])
show("logistic_mixed", "group_sd", ends[".sig01", ])
ends <- quiet(confint(lmer(grouped ~ x + w + (1 + x | group), d, REML = FALSE)))
show("varying_slopes", "slope", ends["x", ])
show("varying_slopes", "root_stds[1]", ends[".sig03", ])
show("crossed", "rater_sd", quiet(confint(lmer(grouped ~ x + w + (1 | group) + (1 | rater), d, REML = FALSE)))[".sig02", ])
fit <- glmer(grouped > 0 ~ x + w + (1 | group) + (1 | rater), d, binomial)
show("crossed_binary", "slope", quiet(confint(fit, "x")))
