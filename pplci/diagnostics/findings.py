"""The kinds of departure from a model, the records that tests report them in, and the correction for multiplicity."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints
from pplci.model.families import ANY, NORMAL, Family
from pplci.model.links import Support
from pplci.problem.problem import Problem
from pplci.problem.requirements import NOT_ONE_DAG

FINDING_LEVEL = 0.05
"""Once the model check has failed, findings below this p-value are reported."""
FAMILY_LEVEL_FRACTION = 0.25
"""The fraction of the model check's level that goes to the declared families, if there are any to test."""

MECHANISM_SHIFT = "shifted mechanism"
NONLINEARITY = "nonlinearity"
IMPERFECT_INTERVENTION = "target still depends"
MISSING_EDGE = "missing edge"
UNEQUAL_VARIANCES = "unequal variance"
HETEROSKEDASTICITY = "uneven noise"
AUTOCORRELATION = "dependent rows"
CONFOUNDING = "hidden common cause"
DEPENDENT_ERRORS = "dependent noise"
MISSPECIFIED_MEAN = "wrong mean"
MISSPECIFIED_FAMILY = "wrong family"
OVERDISPERSION = "overdispersion"

ADVICE_BY_KIND = {
    MISSPECIFIED_MEAN: "Give the variable's mechanism a term for what was found.",
    MISSPECIFIED_FAMILY: "Declare another family or, in a linear model, noise='any'.",
    OVERDISPERSION: "Declare the counts as 'negative-binomial'.",
    DEPENDENT_ERRORS: "A hidden common cause, a curve or uneven noise leaves no order with independent noise. "
    "Transform the variable (try log), or declare the order.",
    MECHANISM_SHIFT: "The condition changes a variable that it does not target. Add that variable to its targets, "
    "as a soft one if it keeps its parents, or drop the condition.",
    NONLINEARITY: "Transform the variable or its parents (try log), or declare a mechanism on a known graph.",
    IMPERFECT_INTERVENTION: "The intervention did not cut its target loose from its parents. "
    "Declare the condition soft.",
    MISSING_EDGE: "The variable depends on an earlier one that the model bars as its parent, or on a hidden cause.",
    UNEQUAL_VARIANCES: "Use variances='unequal'.",
    HETEROSKEDASTICITY: "The noise changes with a parent, or a curve was fitted backwards, which can mislead the "
    "order test. Transform the variable (try log), or declare the order.",
    AUTOCORRELATION: "The default's standard errors allow for that, but not for a trend or a cluster that confounds. "
    "Unless the file is merely sorted, other methods' sets may be far too narrow. Declare the column that groups "
    "the rows as cluster (--cluster), or the one that orders them as time (--time; time=True keeps the present order).",
    CONFOUNDING: "The observational rows and the cause's own experiment disagree. If the experiment moves "
    "nothing but its target, trust it, and declare confounding='any'.",
}

_DESCRIPTION_BY_KIND = {
    MISSPECIFIED_MEAN: "The mean of {variable} is not as declared, {detail}.",
    MISSPECIFIED_FAMILY: "{variable} does not follow its declared family: it has {detail}.",
    OVERDISPERSION: "{variable} is overdispersed: it has {detail}.",
    DEPENDENT_ERRORS: "No order makes each variable's noise independent of what comes before it. "
    "That of {variable} depends most, {detail}.",
    MECHANISM_SHIFT: "{variable} behaves differently under {regime}, which does not target it: {detail}.",
    NONLINEARITY: "{variable} is not linear in its parents, {detail}.",
    IMPERFECT_INTERVENTION: "Under {regime}, {variable} depends on earlier variables, {detail}. "
    "Either it was not cut loose from them, or a hidden common cause misled the order.",
    MISSING_EDGE: "{variable} goes together with variables that the model bars as its parents, {detail}.",
    UNEQUAL_VARIANCES: "The error variances are not equal: {variable} has {detail}.",
    HETEROSKEDASTICITY: "The noise of {variable} varies with its parents, {detail}.",
    AUTOCORRELATION: "Neighbouring rows have similar errors in {variable} ({detail}).",
    CONFOUNDING: "The model's {detail} on {variable} disagrees with the experiment {regime}. A hidden common cause "
    "is a likely reason; another is that the condition reaches {variable} directly.",
}


class Finding(NamedTuple):
    """One departure of one variable from the model."""

    variable: str
    regime: str
    kind: str
    pvalue: float
    size: float
    """The proportion of the residual variation that the departure explains."""
    detail: str

    def describe(self) -> str:
        return _DESCRIPTION_BY_KIND[self.kind].format(variable=self.variable, regime=self.regime, detail=self.detail)


class HypothesisFamily(NamedTuple):
    """The tests of one kind of departure, on a batch of replicates."""

    kind: str
    pvalue: Floats
    size: Floats
    """Both `(batch, test)`."""
    variable: Ints
    regime: Ints
    """Both `(test,)`. Regime -1 means all regimes."""
    details: list[str]
    """For each test, of the batch's first replicate."""


class Residuals(NamedTuple):
    """One variable's fit where it is not intervened on, in standard deviations. Each field is `(observation,)`."""

    fitted: Floats
    residual: Floats
    codes: Ints
    """The index of each observation's regime."""


class MechanismFindings(NamedTuple):
    """The tests of declared means and families. P-values are adjusted for all tests and their fraction of the level."""

    means: list[Finding]
    families: list[Finding]
    residuals: dict[str, Residuals]
    not_normal: tuple[str, ...]
    """These two are empty for a linear model."""
    untested: tuple[str, ...]


def adjust_pvalue(pvalue: Floats | float, test_count: Floats | Ints | float) -> Floats:
    """The Šidák correction: the probability that the least of `test_count` independent p-values is as small."""
    with np.errstate(divide="ignore"):
        return -np.expm1(test_count * np.log1p(-pvalue))


def get_min_pvalue(findings: Iterable[Finding]) -> float:
    """NaN without any finding."""
    return min((finding.pvalue for finding in findings), default=np.nan)


def select_significant(findings: Iterable[Finding]) -> list[Finding]:
    """Those below `FINDING_LEVEL`, largest first."""
    significant = (finding for finding in findings if finding.pvalue < FINDING_LEVEL)
    return sorted(significant, key=lambda finding: -finding.size)


def select_strongest(problem: Problem, by_node: list[list[HypothesisFamily]]) -> dict[tuple[str, str, str], Finding]:
    """The first replicate's finding with the least adjusted p-value, for each variable, regime and kind."""
    data, strongest = problem.data, dict[tuple[str, str, str], Finding]()
    for families in by_node:
        for family in families:
            pvalues = adjust_pvalue(family.pvalue[0], len(family.details) * len(families) * len(by_node))
            for test in np.argsort(-family.size[0], kind="stable"):
                regime = "all" if family.regime[test] < 0 else str(data.regimes[family.regime[test]])
                key = data.variables[family.variable[test]], regime, family.kind
                finding = Finding(*key, pvalues[test].item(), family.size[0, test].item(), family.details[test])
                if key not in strongest or finding.pvalue < strongest[key].pvalue:
                    strongest[key] = finding
    return strongest


def collect_tested_kinds(by_node: list[list[HypothesisFamily]]) -> set[str]:
    """The kinds with an estimable test in the first replicate. A 0/1 parent's square, for one, is collinear with it."""
    return {family.kind for families in by_node for family in families if family.size[0].any()}


def is_testable_family(family: Family) -> bool:
    """Normal errors are the default, not a declaration. With finitely many levels, only the predictors can be wrong."""
    return family not in (NORMAL, ANY) and family.support not in (Support.BINARY, Support.LEVELS)


def has_testable_families(problem: Problem) -> bool:
    """Latent confounders add to the errors, whose distribution is then not the declared one."""
    model = problem.model
    families = model.families if model.linear else [node.family for node in model.declared_nodes]
    return not problem.features & NOT_ONE_DAG and any(map(is_testable_family, families))
