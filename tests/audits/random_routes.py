"""Random studies with nonlinear covariate effects for the default's routes other than adjustment."""

from functools import partial

import numpy as np

from tests.audits.random_designs import draw_design
from tests.audits.random_functions import CovariateDistribution, FunctionFamily, draw_signed
from tests.audits.random_systems import generate_study
from tests.audits.scenarios import INTERVENTION, Scenario


def generate_experiment(seed):
    """The system of `seed` with a randomized binary cause, marked as an intervention, and no graph."""
    design = draw_design(seed)._replace(overlap="randomized", cause="binary", estimand="ate", scale="difference")
    study = generate_study(design)
    return study._replace(
        frame=study.frame.assign(do="x"), dataset_options=study.dataset_options | INTERVENTION, model_options={}
    )


def generate_partially_linear_study(simulate_variables, graph, seed):
    """Each variable is linear in its parents, plus its own random function of the covariates and a normal error."""
    design, rng = draw_design(seed), np.random.default_rng([seed, *b"route"])
    distribution = CovariateDistribution(rng, design.covariate_count, design.level_count)
    family = FunctionFamily(rng, distribution, design.nonlinearity)
    covariates = distribution.draw_rows(rng, np.arange(design.row_count))

    def draw_exogenous():
        return rng.uniform(0.4, 1.2) * family.draw_function(rng)(covariates) + rng.normal(size=design.row_count)

    variables, truth = simulate_variables(rng, draw_exogenous, rng.normal(size=design.row_count))
    frame = distribution.build_frame(covariates)
    return Scenario(frame.assign(**variables), truth, {"covariates": list(frame)}, {"graph": graph})


def simulate_instrument(rng, draw_exogenous, confounder):
    strength, effect, confounding = draw_signed(rng, 0.3, 1, 3)
    instrument = draw_exogenous()
    x = strength * instrument + confounder + draw_exogenous()
    return {"v": instrument, "x": x, "y": effect * x + confounding * confounder + draw_exogenous()}, effect


def simulate_front_door(rng, draw_exogenous, confounder):
    first_effect, second_effect, confounding = draw_signed(rng, 0.3, 1, 3)
    x = confounder + draw_exogenous()
    mediator = first_effect * x + draw_exogenous()
    y = second_effect * mediator + confounding * confounder + draw_exogenous()
    return {"x": x, "m": mediator, "y": y}, first_effect * second_effect


def simulate_unknown_graph(rng, draw_exogenous, confounder):
    """The confounder w is measured. Each edge of w -> x -> m -> y, w -> y and x -> y has probability 0.7."""
    w_on_x, x_on_m, m_on_y, w_on_y, x_on_y = draw_signed(rng, 0.2, 0.8, 5) * (rng.random(5) < 0.7)
    w = confounder + draw_exogenous()
    x = w_on_x * w + draw_exogenous()
    mediator = x_on_m * x + draw_exogenous()
    y = x_on_y * x + m_on_y * mediator + w_on_y * w + draw_exogenous()
    return {"w": w, "x": x, "m": mediator, "y": y}, x_on_y + x_on_m * m_on_y


ROUTES = {
    "experiment": generate_experiment,
    "instrument": partial(generate_partially_linear_study, simulate_instrument, "v -> x -> y; x <-> y"),
    "front-door": partial(generate_partially_linear_study, simulate_front_door, "x -> m -> y; x <-> y"),
    "unknown-graph": partial(generate_partially_linear_study, simulate_unknown_graph, None),
}
