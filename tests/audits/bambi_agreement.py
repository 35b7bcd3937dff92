"""The posterior of each family against Bambi's, under the same priors. It needs Bambi and nutpie.

Run `python -m tests.audits.bambi_agreement [word ...]`. Bambi's moments are stored with its call in
`bambi_agreement.json`, and a case that is stored there is not sampled by Bambi again.
"""

import json
import logging
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import pplci
from tests.audits.arguments import select_names
from tests.support.family_systems import OUTCOMES, get_outcome_name, load_system

STORED = Path(__file__).with_suffix(".json")
ROW_COUNT = 150
NARROW, WIDE = ("Normal", {"mu": 0, "sigma": 0.5}), ("Normal", {"mu": 0, "sigma": 100})
POSITIVE, PROBABILITY = ("Gamma", {"alpha": 4, "beta": 2}), ("Beta", {"alpha": 3, "beta": 2})
_SITES = 'groups = { site = 10 }\nvalues = { "sd[site:intercept]" = 0.7 }'
_FIELDS = OUTCOMES | {"laplace": 'noise = "laplace"', "multilevel": f"{OUTCOMES['binary']}\n{_SITES}"}


class Case(NamedTuple):
    bambi_family: str
    parameters: tuple = ()
    """Beside the coefficients: the name in pplci, the name in Bambi, and the prior."""
    bambi_response: str = "y"
    terms: str = ""
    has_same_intercept: bool = True
    """If not, both intercepts get a prior that is flat where the likelihood is, and they are not compared."""


_ALPHA, _PSI, _SCALE = ("alpha", "alpha", POSITIVE), ("psi", "psi", PROBABILITY), ("scale", "sigma", POSITIVE)
CASES = {
    "normal": Case("gaussian", (_SCALE,)),
    "student-t": Case("t", (_SCALE, ("nu", "nu", ("Gamma", {"alpha": 4, "beta": 0.5})))),
    "laplace": Case("laplace", (("scale", "b", POSITIVE),)),
    "binary": Case("bernoulli"),
    "binomial": Case("binomial", bambi_response="p(y, 10)"),
    "poisson": Case("poisson"),
    "negative-binomial": Case("negativebinomial", (_ALPHA,)),
    "gamma": Case("gamma", (_ALPHA,)),
    "lognormal": Case("lognormal", (("sigma", "sigma", POSITIVE),)),
    "weibull": Case("weibull", (_ALPHA,), has_same_intercept=False),
    "beta": Case("beta", (("nu", "kappa", POSITIVE),)),
    "ordinal": Case("cumulative", has_same_intercept=False),
    "categorical": Case("categorical"),
    "zero-inflated-poisson": Case("zero_inflated_poisson", (_PSI,)),
    "zero-inflated-negative-binomial": Case("zero_inflated_negativebinomial", (_PSI, _ALPHA)),
    "hurdle-gamma": Case("hurdle_gamma", (_PSI, _ALPHA)),
    "Wald": Case("wald", (("lam", "lam", POSITIVE),)),
    "censored normal": Case("gaussian", (_SCALE,), "censored(y, status)"),
    "multilevel": Case("bernoulli", (("sd[site:intercept]", "1|site_sigma", POSITIVE),), terms=" + (1 | site)"),
}


def list_parameters(name):
    case = CASES[name]
    intercept = "intercept", "Intercept", NARROW if case.has_same_intercept else WIDE
    return [intercept, ("weight[x]", "x", NARROW), *case.parameters]


def build_analysis(name):
    """Return the rows, and the model `y ~ x` with the priors of the case."""
    with tempfile.TemporaryDirectory() as directory:
        truth = load_system(Path(directory), _FIELDS[name], CASES[name].terms)
    frame = pplci.simulate(truth, ROW_COUNT, random_seed=1).to_frame()
    priors = {f"y.{ours}": prior for ours, _, prior in list_parameters(name)}
    if name == "categorical":
        priors |= {key.replace("y.", "y.logit[c]."): prior for key, prior in priors.items()}
    if name == "ordinal":
        priors |= dict.fromkeys(("y.gap[1]", "y.gap[2]"), ("HalfNormal", {"sigma": 100}))
    priors = pplci.Priors(parameters={key: pplci.Prior(kind, **options) for key, (kind, options) in priors.items()})
    model = pplci.Model(f"y ~ x{CASES[name].terms}", noise={"y": truth.get_declared_family("y")}, priors=priors)
    return frame.filter(["x", "y", "site"]), model


def summarize_draws(draws):
    import arviz as az

    return {"mean": float(draws.mean()), "sd": float(draws.std()), "mcse": float(az.mcse(draws))}


def sample_bambi(name, frame):
    import bambi
    from pymc.distributions.transforms import ordered

    case, options = CASES[name], {"center_predictors": False}
    priors = {theirs: bambi.Prior(kind, **arguments) for _, theirs, (kind, arguments) in list_parameters(name)}
    if case.terms:
        priors["1|site"] = bambi.Prior("Normal", mu=0, sigma=priors.pop("1|site_sigma"))
    if name == "ordinal":
        del priors["Intercept"]
        priors["threshold"] = bambi.Prior("Normal", mu=np.array([-1.0, 0, 1]), sigma=100, transform=ordered)
        frame = frame.astype({"y": int}).astype({"y": "category"})
        frame["y"] = frame["y"].cat.as_ordered()
    if name in ("gamma", "Wald"):
        options["link"] = "log"
    if name == "binomial":
        frame = frame.astype({"y": int})
    if name == "censored normal":
        frame = frame.assign(status=np.where(frame["y"] >= 0.8, "right", "none"))
    formula = f"{case.bambi_response} ~ x{case.terms}"
    model = bambi.Model(formula, frame, case.bambi_family, priors, **options)
    posterior = model.fit(chains=4, cores=1, random_seed=0, progressbar=False).posterior
    compared = list_parameters(name)[not case.has_same_intercept :]
    # A categorical outcome has a coefficient for each level but the first.
    draws = {f"y.{ours}": posterior[theirs].values.reshape(4, 1000, -1) for ours, theirs, _ in compared}
    draws |= {key.replace("y.", "y.logit[c]."): each[..., 1:] for key, each in draws.items() if each.shape[-1] > 1}
    call = f"bambi.Model({formula!r}, frame, {case.bambi_family!r}, {priors}, **{options}).fit(chains=4, random_seed=0)"
    moments = {key: summarize_draws(each[..., 0]) for key, each in draws.items()}
    return {"version": bambi.__version__, "call": call, "moments": moments}


def compare_case(name):
    """Print the differences of the means in Monte Carlo standard errors, and the ratios of the standard deviations."""
    (frame, model), stored = build_analysis(name), json.loads(STORED.read_text()) if STORED.exists() else {}
    if name not in stored:
        stored[name] = sample_bambi(name, frame)
        STORED.write_text(json.dumps(stored, indent=1) + "\n")
    outcome = get_outcome_name(name)
    posterior = pplci.posterior(frame, "x", outcome, model, cores=1).idata.posterior
    for parameter, expected in stored[name]["moments"].items():
        actual = summarize_draws(posterior[outcome + parameter.removeprefix("y")].values)
        z_score = (actual["mean"] - expected["mean"]) / np.hypot(actual["mcse"], expected["mcse"])
        print(f"{name:<32}{parameter:<24}z = {z_score:5.2f}  sd ratio {actual['sd'] / expected['sd']:.3f}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in select_names(CASES):
        compare_case(name)
