"""Named regression cases. They use only the documented API, and seeded inputs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import pplci
from pplci import Model

EXAMPLES = Path(__file__).parents[2] / "examples"
CLOSED_FORM_RTOL = 1e-9
OPTIMIZED_RTOL = 1e-5


class Case(NamedTuple):
    """A function that returns the values to compare, and their relative tolerance."""

    compute_result: Callable[[], object]
    rtol: float


CASES: dict[str, Case] = {}


def add_case(name, compute_result, rtol=CLOSED_FORM_RTOL):
    """Register `compute_result` under the unique `name`, of the form "area/name"."""
    assert name not in CASES, f"duplicate case name {name!r}"
    CASES[name] = Case(compute_result, rtol)


def summarize_result(result):
    """Return the JSON form and the printed text of `result`."""
    return {"result": result.to_dict(), "printed": str(result)}


def add_call(name, function, make_data, *arguments, rtol=CLOSED_FORM_RTOL, **options):
    """Register the case `function(make_data(), *arguments, **options)`."""
    add_case(name, lambda: summarize_result(function(make_data(), *arguments, **options)), rtol)


def add_effect(name, make_data, model=None, *, pair=("x", "y"), **options):
    """Register a call of `pplci.effect` for `pair`, the cause and the outcome."""
    add_call(name, pplci.effect, make_data, *pair, model, **options)


# Inputs. Each case builds its own dataset, so no cached state is shared between cases.

GRAPH = "z -> x -> m -> y; z -> y; x -> y"
TIERS = [["z"], ["x"], ["m", "y"]]
INSTRUMENT_GRAPH = "z -> x -> y; x <-> y"
FRONT_DOOR_GRAPH = "x -> m -> y; x <-> y"
NOISE_SAMPLERS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "uniform": lambda rng, size: rng.uniform(-1.7, 1.7, size),
    "laplace": lambda rng, size: rng.laplace(size=size),
    "student-t": lambda rng, size: rng.standard_t(4, size),
}


def make_linear(
    targets=(), *, row_count=240, seed=1, noise="normal", curvature=0.0, dose=None, context=(), missing=None, **options
):
    """Sample `GRAPH`: `row_count` observational rows, and a third as many for each of `targets`.

    `dose` fixes the do-value. `context` lists the columns among age, site, clinic and day to include.
    `missing` is passed to `Dataset`, and makes some cells NaN. Other `options` go to `Dataset` unchanged.
    """
    rng = np.random.default_rng(seed)
    labels = np.repeat(["", *targets], [row_count] + [row_count // 3] * len(targets))
    size = len(labels)
    age, site, clinic = rng.normal(50, 8, size), rng.integers(3, size=size), rng.integers(30, size=size)
    context_columns = {
        "age": (age, 0.04 * (age - 50)),
        "site": (np.array(["north", "south", "west"])[site], 0.5 * site),
        "clinic": (np.char.add("c", clinic.astype(str)), 0),
        "day": (np.arange(size), 0),
    }
    offset = sum(context_columns[name][1] for name in context)

    def sample_node(name, mean):
        errors = NOISE_SAMPLERS[noise](rng, size)
        if "clinic" in context:
            errors += 0.5 * rng.normal(size=30)[clinic]
        if "day" in context:
            errors = np.convolve(errors, 0.5 ** np.arange(8))[:size]
        values = mean + offset + errors
        do_values = rng.normal(1, 1.5, size) if dose is None else dose
        return np.where(labels == name, values + 1.5 if options.get("soft") else do_values, values)

    z = sample_node("z", 0)
    x = sample_node("x", 0.8 * z)
    m = sample_node("m", 0.7 * x + curvature * x**2)
    y = sample_node("y", 0.4 * x + 0.6 * m - 0.5 * z)
    frame = pd.DataFrame({"z": z, "x": x, "m": m, "y": y} | {name: context_columns[name][0] for name in context})
    if missing:
        frame.loc[::17, "m"] = np.nan
        options["missing"] = missing
    if targets:
        frame["do"], options["intervention"] = labels, "do"
    return pplci.Dataset(frame, **options)


def make_confounded(structure, strength=0.8, direct_effect=0.0):
    """Sample a system with a hidden cause of x and y. `strength` is the weight of the instrument z."""
    z, w, hidden, *errors = np.random.default_rng(2).normal(size=(6, 400))
    x = hidden + errors[0]
    if structure == "front door":
        m = 0.8 * x + errors[1]
        return pplci.Dataset({"x": x, "m": m, "y": 0.6 * m + hidden + errors[2]})
    x += strength * z + (0.6 * w if structure == "two instruments" else 0)
    columns = {"z": z, "x": x, "y": 0.5 * x + direct_effect * w + hidden + errors[2]}
    return pplci.Dataset(columns | ({"w": w} if structure == "two instruments" else {}))


def make_outcome(kind, randomized=False):
    """Sample z -> x -> y, z -> y, with the outcome distribution `kind`. If `randomized`, half the rows set x."""
    rng = np.random.default_rng(3)
    z, x, errors = rng.normal(size=(3, 300))
    is_treated = (np.arange(300) >= 150) & randomized
    x += np.where(is_treated, 0, 0.6 * z)
    predictor = 0.5 * x + 0.3 * z
    outcomes = {
        "binary": rng.binomial(1, 1 / (1 + np.exp(-predictor))),
        "count": rng.poisson(np.exp(predictor)),
        "heteroskedastic": predictor + errors * (0.3 + np.abs(x)),
        "quadratic": predictor + 0.4 * x**2 + errors,
        "laplace": predictor + rng.laplace(size=300),
        "student-t": predictor + rng.standard_t(3, 300),
    }
    frame = pd.DataFrame({"z": z, "x": x, "y": outcomes[kind]})
    return pplci.Dataset(frame, intervention=np.where(is_treated, "x", "") if randomized else None)


def make_labelled():
    """Sample a cause with three text levels."""
    rng = np.random.default_rng(4)
    z, level = rng.normal(size=300), rng.integers(3, size=300)
    labels = np.array(["placebo", "low", "high"])[level]
    return pplci.Dataset(pd.DataFrame({"z": z, "x": labels, "y": 0.6 * level + z + rng.normal(size=300)}))


def make_chain(variable_count):
    """Sample the chain x0 -> x1 -> ... with unit weights."""
    values = np.random.default_rng(0).normal(size=(400, variable_count)).cumsum(axis=1)
    return pplci.Dataset(pd.DataFrame(values).add_prefix("x"))


def make_screen(target_count=4, outcome_count=20, control_count=120, context=(), **options):
    """Sample a screen of soft interventions, 30 rows per target. The last target is not measured."""
    rng = np.random.default_rng(5)
    codes = np.repeat(np.arange(-1, target_count), [control_count] + [30] * target_count)
    depth, well = rng.normal(size=len(codes)), rng.integers(24, size=len(codes))
    values = rng.normal(size=(len(codes), outcome_count))
    values -= 2 * (codes[:, None] == np.arange(outcome_count))
    values[:, 1:] += 0.7 * values[:, :-1].copy()
    values += 0.4 * depth[:, None] * ("depth" in context)
    values += 0.3 * rng.normal(size=(24, outcome_count))[well] * ("well" in context)
    columns = {"depth": depth, "well": np.char.add("w", well.astype(str))}
    columns |= {name: rng.normal(size=len(codes)) for name in context if name not in columns}
    frame = pd.DataFrame(values).add_prefix("g").drop(columns=f"g{target_count - 1}")
    frame = frame.join(pd.DataFrame({name: columns[name] for name in context}, index=frame.index))
    labels = ["" if code < 0 else f"g{code}" for code in codes]
    return pplci.Dataset(frame, intervention=labels, soft=True, unmeasured_targets=True, **options)


def read_trial():
    """Read examples/trial.csv."""
    return pplci.read(EXAMPLES / "trial.csv", intervention="do")


def read_screen():
    """Read examples/screen.csv, which has count outcomes."""
    options = {"targets": {"non-targeting": []}, "soft": True, "unmeasured_targets": True}
    return pplci.read(EXAMPLES / "screen.csv", intervention="guide", **options)


make_experiment = partial(make_linear, ["x"])
make_all_targets = partial(make_linear, ["z", "x", "m", "y"])
make_soft = partial(make_experiment, soft=True)
make_curved = partial(make_linear, ["z"], curvature=0.5)
make_covariates = partial(make_linear, context=["age", "site"], covariates=["age", "site"])
make_clustered = partial(make_linear, context=["clinic"], cluster="clinic")
make_serial = partial(make_linear, context=["day"], time="day")
make_instrument = partial(make_confounded, "instrument")
make_front_door = partial(make_confounded, "front door")
TRIANGLE = "z -> x -> y; z -> y"

# The default method.
add_effect("default/graph", make_linear, GRAPH)
add_effect("default/declared-instrument", make_instrument, Model(INSTRUMENT_GRAPH, confounding="any"))
add_effect("default/experiment", make_experiment)
add_effect("default/experiment-after-graph-failure", make_experiment, "z -> x -> m -> y")
add_effect("default/two-stage", partial(make_linear, ["z", "m"]))
add_effect("default/ancestral-after-check-failure", make_curved)
add_effect("default/ancestral-outer-set", partial(make_chain, 26), pair=("x10", "x11"))
add_effect("default/ancestral-bounded-confounding", make_linear, Model(tiers=TIERS, confounding=0.05))
add_effect("default/ancestral-any-confounding", make_linear, Model(confounding="any"))
add_effect("default/observational", make_linear)
add_effect("default/tiers", make_linear, Model(tiers=TIERS), alpha=0.1)
add_effect("default/required-forbidden", make_linear, Model(required=["x -> m"], forbidden=["y -> z"]))
add_effect("default/equal-variances", make_linear, Model(variances="equal"))
add_effect("default/pooled", make_all_targets, Model(confounding="none"))
add_effect("default/graph-downstream-targets", make_all_targets, GRAPH)
add_effect("default/no-path", make_linear, GRAPH, pair=("y", "x"))
add_effect("default/partly-directed", make_linear, "z -- x; x -- m; m -> y; z -> y; x -> y")
add_effect("default/graph-bounded-confounding", make_linear, Model(GRAPH, confounding=0.1))
add_effect("default/soft-pooled", make_soft, Model(confounding="none"))
add_effect("default/covariates-graph", make_covariates, GRAPH)
add_effect("default/covariates-unknown-graph", partial(make_covariates, ["z"]))
add_effect("default/spline-covariate", partial(make_linear, context=["age"], covariates="bs(age, df=4)"), GRAPH)
add_effect("default/cluster-graph", make_clustered, GRAPH)
add_effect("default/cluster-unknown-graph", partial(make_clustered, ["z"]))
add_effect("default/time", make_serial, GRAPH)
add_effect("default/binary-outcome", partial(make_outcome, "binary"), TRIANGLE)
add_effect("default/count-outcome", partial(make_outcome, "count"), TRIANGLE)
add_effect("default/heteroskedastic", partial(make_outcome, "heteroskedastic"), TRIANGLE)
add_effect("default/heavy-tails", partial(make_linear, ["z"], noise="student-t"))
add_effect("default/any-noise", partial(make_linear, noise="uniform", row_count=1000), Model(noise="any"))
add_effect("default/contrast", make_linear, GRAPH, contrast=(1, -2))
add_effect("default/labelled-cause", make_labelled, "z -> y; x -> y", contrast=("placebo", "high"))
add_effect("default/subgroups", make_covariates, GRAPH, by="site")
add_effect("default/missing-drop", partial(make_linear, missing="drop"), GRAPH)
add_effect("default/sampled-rows", partial(make_linear, ["z"], row_count=120_000))
add_effect("default/trial-file", read_trial, pair=("age", "dose"))

# Experiments.
add_effect("experiment/varying-dose", make_experiment, method="experiment")
add_effect("experiment/constant-dose", partial(make_experiment, dose=2.0))
add_effect("experiment/weak-dose", partial(make_experiment, dose=0.0), method="experiment")
add_effect("experiment/soft", make_soft)
add_effect("experiment/tiers", make_experiment, Model(tiers=TIERS))
add_effect("experiment/covariates", partial(make_covariates, ["x"], dose=2.0))
add_effect("experiment/cluster", partial(make_clustered, ["x"], soft=True))
add_effect("experiment/time", partial(make_serial, ["x"]))
add_effect("experiment/binary-outcome", partial(make_outcome, "binary", randomized=True))

# Graphs with hidden causes.
TWO_INSTRUMENTS = "z -> x -> y; w -> x; x <-> y"
add_effect("hidden/adjustment", make_linear, "u [latent]; u -> z; u -> x; z -> y; x -> m -> y; x -> y")
add_effect("hidden/instrument", make_instrument, INSTRUMENT_GRAPH)
add_effect("hidden/weak-instrument", partial(make_instrument, 0.05), INSTRUMENT_GRAPH)
add_effect("hidden/two-instruments", partial(make_confounded, "two instruments"), TWO_INSTRUMENTS)
add_effect("hidden/invalid-instrument", partial(make_confounded, "two instruments", 0.8, 0.9), TWO_INSTRUMENTS)
add_effect("hidden/front-door", make_front_door, FRONT_DOOR_GRAPH)
add_effect("hidden/not-identified", make_instrument, "x -> y; x <-> y")
add_effect("hidden/experiment", make_experiment, GRAPH + "; x <-> y")
add_effect(
    "hidden/intervention-as-instrument", partial(make_linear, ["z"]), "z -> x -> m; x <-> m; z <-> m", pair=("x", "m")
)
add_effect("hidden/instrument-cluster", make_clustered, "z -> x -> m; x <-> m", pair=("x", "m"))
add_effect("hidden/instrument-covariates", make_covariates, "z -> x -> m; x <-> m", pair=("x", "m"))
add_effect("hidden/lrt", make_instrument, INSTRUMENT_GRAPH, method="lrt", rtol=OPTIMIZED_RTOL)
add_effect("hidden/split", make_front_door, FRONT_DOOR_GRAPH, method="split", rtol=OPTIMIZED_RTOL)
add_call("hidden/fit", pplci.fit, make_instrument, INSTRUMENT_GRAPH, rtol=OPTIMIZED_RTOL)

# Named methods on linear Gaussian models. With interventions on mediators, the profile likelihood is iterative.
add_effect("gaussian/ancestral", make_all_targets, method="ancestral")
add_effect("gaussian/two-stage", make_all_targets, method="two-stage")
add_effect("gaussian/two-stage-no-intercept", make_linear, Model(GRAPH, intercept=False), method="two-stage")
add_effect("gaussian/split", make_all_targets, method="split", random_seed=3, rtol=OPTIMIZED_RTOL)
add_effect("gaussian/split-repeats", make_experiment, method="split", repeats=5, rtol=OPTIMIZED_RTOL)
add_effect("gaussian/split-cluster", make_clustered, GRAPH, method="split", rtol=OPTIMIZED_RTOL)
add_effect("gaussian/split-soft", make_soft, method="split", rtol=OPTIMIZED_RTOL)
add_effect("gaussian/lrt", make_all_targets, method="lrt", rtol=OPTIMIZED_RTOL)
add_effect("gaussian/lrt-equal-variances", make_linear, Model(variances="equal"), method="lrt", rtol=OPTIMIZED_RTOL)
add_effect("gaussian/lrt-covariates", make_covariates, GRAPH, method="lrt", rtol=OPTIMIZED_RTOL)
for variances in ("unequal", "equal", "partial"):
    add_effect(f"gaussian/dual-{variances}", make_linear, Model(variances=variances), method="dual")
add_effect("gaussian/dual-sparse", make_linear, Model(forbidden=["z -> m"]), method="dual", rtol=OPTIMIZED_RTOL)
add_effect("gaussian/learn-then-fit", make_all_targets, method="learn-then-fit")
add_effect("gaussian/bootstrap", make_all_targets, method="bootstrap")
add_call("gaussian/fit", pplci.fit, make_all_targets)
add_call("gaussian/fit-covariates", pplci.fit, make_covariates, GRAPH)
add_call("gaussian/compare", pplci.compare, make_all_targets, "x", "y", rtol=OPTIMIZED_RTOL)


def compute_profile(method, targets):
    """Return the p-value and the profile statistic, which `to_dict` omits."""
    result = pplci.effect(make_linear(targets, row_count=90), "x", "y", Model(tiers=TIERS), method=method)
    return {"pvalue": result.pvalue, "profile": result.profile([0.3, 0.8, 1.2]), "threshold": result.threshold}


add_case("default/pvalue-profile", partial(compute_profile, "auto", ["z"]), OPTIMIZED_RTOL)
add_case("gaussian/pvalue-profile", partial(compute_profile, "split", ["m"]), OPTIMIZED_RTOL)

# Likelihoods that are maximized numerically.
QUADRATIC_MODEL = Model(TRIANGLE, mechanisms={"y": "a + b * x + c * x^2 + d * z"})
BINARY_MODEL = Model(TRIANGLE, noise={"y": "binary"})
for name, kind, model, options in [
    ("binary", "binary", BINARY_MODEL, {"contrast": (0, 1)}),
    ("count-lrt", "count", Model(TRIANGLE, noise={"y": "count"}), {"contrast": (0, 1), "method": "lrt"}),
    ("formula", "quadratic", QUADRATIC_MODEL, {"contrast": (0, 2)}),
    (
        "misspecified-mean",
        "quadratic",
        Model(TRIANGLE, mechanisms={"y": "a + b * tanh(x) + d * z"}),
        {"contrast": (0, 2)},
    ),
    ("student-t-lrt", "student-t", Model(TRIANGLE, noise={"y": "student-t"}), {"method": "lrt"}),
    ("laplace-split", "laplace", Model(TRIANGLE, noise={"y": "laplace"}), {"method": "split"}),
]:
    add_effect(f"numerical/{name}", partial(make_outcome, kind), model, rtol=OPTIMIZED_RTOL, **options)
MEDIATOR_MODEL = Model(GRAPH, mechanisms={"m": "a + b * x + c * x^2"})
make_curved_covariates = partial(make_covariates, curvature=0.5)
add_effect(
    "numerical/mediator-covariates", make_curved_covariates, MEDIATOR_MODEL, contrast=(0, 1), rtol=OPTIMIZED_RTOL
)
make_curved_clusters = partial(make_clustered, curvature=0.5)
add_effect("numerical/mediator-cluster", make_curved_clusters, MEDIATOR_MODEL, contrast=(0, 1), rtol=OPTIMIZED_RTOL)
add_call("numerical/fit", pplci.fit, partial(make_outcome, "quadratic"), QUADRATIC_MODEL, rtol=OPTIMIZED_RTOL)


# Many pairs, and screens.
def compute_effects(make_data, model=None, row_step=1, **options):
    """Return every `row_step`-th row of the table of effects, the column sums, and the discoveries."""
    results = pplci.effects(make_data(), model, **options)
    frame = results.to_frame()
    return {
        "table": frame.iloc[::row_step],
        "row_count": len(frame),
        "absolute_sums": frame.select_dtypes("float").replace([np.inf, -np.inf], np.nan).abs().sum().to_dict(),
        "discoveries": results.discoveries(fdr=0.05).head(12) if isinstance(results, pplci.ScreenEffects) else None,
        "printed": str(results),
    }


add_case("effects/default", partial(compute_effects, partial(make_linear, ["z", "m"])))
add_case("effects/simultaneous", partial(compute_effects, make_linear, GRAPH, causes=["z", "x"], simultaneous=True))
add_case("effects/discoveries", lambda: pplci.effects(make_all_targets()).discoveries(fdr=0.05))
make_adjusted_screen = partial(make_screen, context=["depth"], covariates=["depth"])
add_case("screen/counts", partial(compute_effects, read_screen, row_step=23))
add_case("screen/plain", partial(compute_effects, make_screen, row_step=5))
add_case("screen/covariates", partial(compute_effects, make_adjusted_screen, row_step=5))
# This size exceeds the budget for one regression per target, so the controls are fitted once for all targets.
MANY_COVARIATES = ["depth", *(f"pc{index}" for index in range(9))]
make_large_screen = partial(make_screen, 100, 101, 6000, context=MANY_COVARIATES, covariates=MANY_COVARIATES)
add_case("screen/covariates-many-targets", partial(compute_effects, make_large_screen, row_step=503))
add_case("screen/cluster", partial(compute_effects, partial(make_screen, context=["well"], cluster="well"), row_step=5))
add_effect("screen/unmeasured-target", make_screen, pair=("g3", "g4"))
add_call("screen/check", pplci.check, make_screen)

# Model checks.
add_call("check/passing", pplci.check, make_all_targets)
add_call("check/nonlinearity", pplci.check, make_curved)
add_call("check/missing-edge", pplci.check, make_experiment, "z -> x -> m -> y")
add_call("check/hidden-graph", pplci.check, make_linear, "z -> x -> m -> y; x <-> y")
add_call("check/undeclared-time", pplci.check, partial(make_linear, context=["day"], exclude="day"))


# Posteriors.
def compute_posterior(make_data, model=None):
    """Return an exact posterior with its edge probabilities."""
    result = pplci.posterior(make_data(), "x", "y", model, sampler="exact", draws=200)
    return summarize_result(result) | {"edge_probabilities": result.edge_probabilities}


def compute_log_density(make_data, model):
    """Return the log-density of the PyMC model at fixed values of its unconstrained variables."""
    pymc_model = model.to_pymc(make_data())
    variables = sorted(pymc_model.value_vars, key=lambda variable: variable.name)
    shapes = pymc_model.eval_rv_shapes()
    point = {each.name: np.full(shapes[each.name], 0.1 + 0.05 * index) for index, each in enumerate(variables)}
    return {"point": point, "log_density": pymc_model.compile_logp(mode="FAST_COMPILE")(point)}


def compute_graph_ranking():
    """Return the LOO scores of two graphs."""
    return pplci.compare_graphs(make_experiment(), {"true": GRAPH, "chain": "z -> x -> m -> y"}, draws=50)


add_case("posterior/unknown-graph", partial(compute_posterior, make_experiment))
add_case("posterior/known-graph", partial(compute_posterior, make_all_targets, GRAPH))
add_case("posterior/covariates", partial(compute_posterior, partial(make_covariates, ["x"])), OPTIMIZED_RTOL)
add_case("posterior/log-density", partial(compute_log_density, make_experiment, Model(GRAPH)))
add_case("posterior/log-density-binary", partial(compute_log_density, partial(make_outcome, "binary"), BINARY_MODEL))
add_case("posterior/compare-graphs", compute_graph_ranking, OPTIMIZED_RTOL)


# Simulation, planning and studies.
def simulate_rows(noise):
    """Return a few rows of each kind of regime."""
    interventions = [pplci.Do("X1", 3, mean=2), pplci.Soft("X2", 3, shift=-1, noise=0.5)]
    return pplci.simulate(Model.load("M3.1").replace(noise=noise), 4, interventions, random_seed=7).to_frame()


def run_small_study(**fields):
    """Return the results of a study with 20 replications."""
    return pplci.run_study({"n": 120, "observational": 0.5, **fields}, replications=20, workers=1)


add_case("study/simulate", partial(simulate_rows, "normal"))
add_call("study/plan-model", pplci.plan, partial(Model.load, "M2.1"), "X1", "X2", 100, replications=10)
# Each design sets x. Any other has a constant width, whose standard error is only rounding error.
DESIGNS = {"narrow": [pplci.Do("x", 100)], "wide": [pplci.Do((), 40), pplci.Do("x", 60, sd=3)]}
add_call("study/plan-pilot", pplci.plan, make_experiment, "x", "y", 100, designs=DESIGNS, replications=10)
add_case(
    "study/methods", partial(run_small_study, model="M3.1", methods=["auto", "two-stage", "split"]), OPTIMIZED_RTOL
)
add_case("study/random-graphs", partial(run_small_study, size=4, methods=["auto", "ancestral"], check=True))


# Errors.
def capture_error(make_data, *arguments, **options):
    """Return the class and the message of the error that `pplci.effect` raises."""
    try:
        pplci.effect(make_data(), *arguments, **options)
    except pplci.PplciError as error:
        return {"error": type(error).__name__, "message": str(error)}
    raise AssertionError("pplci.effect did not raise PplciError")


add_case("errors/lrt-cluster", partial(capture_error, make_clustered, "x", "y", method="lrt"))
add_case("errors/no-experiment", partial(capture_error, make_linear, "x", "y", method="experiment"))
