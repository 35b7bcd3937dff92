import numpy as np
import pandas as pd
import pytest

import pplci
from pplci.problem.interventions import parse_intervention_options

GRAPH = "c -> a -> m -> y; a -> b -> y; c -> y"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(100, 4)), columns=["c", "a", "m", "y"])
    return pplci.Dataset(frame.assign(b=rng.choice(["no", "yes"], 100)))


def pose_question(data, cause, graph=GRAPH, mediators=None, path="total", **options):
    cause, interventions = parse_intervention_options(cause, "y", mediators, path)
    return pplci.Question.pose(data, [(cause, "y")], pplci.Model(graph), interventions=interventions, **options)


def test_joint_contrast_takes_labels_and_a_cause_that_is_held_fixed(data):
    estimand = pose_question(data, ["a", "b"], contrast=((2, "no"), (2, "yes"))).estimand
    assert estimand.intervention_table.tolist() == [[2, 2], [0, 1]]
    assert estimand.format_name("a", "y", data.labels) == "joint effect of a and b, from (2, no) to (2, yes), on y"


def test_mediators_default_to_all_intermediate_nodes(data):
    estimand = pose_question(data, "a", path="direct").estimand
    assert estimand.format_name("a", "y") == "natural direct effect of a on y not through m or b"


@pytest.mark.parametrize(
    ("cause", "options", "message"),
    [
        ([], {}, "cause is empty"),
        (["a", "a"], {}, "must differ"),
        (["a", "b"], {}, "needs a contrast"),
        (["a", "b"], {"contrast": (0, 1)}, "one value for each cause"),
        (["a", "b"], {"contrast": ((0, 1), (0, 1))}, "two different settings"),
        (["a", "m"], {"contrast": ((0, "high"), (1, 1))}, "finite number"),
        (["a", "b"], {"contrast": ((0, 0), (1, 1)), "estimand": "att"}, "needs estimand='ate'"),
        (["a", "b"], {"path": "direct"}, "need one cause"),
        ("a", {"path": "sideways"}, "path must be one of"),
        ("a", {"path": "direct", "mediators": "y"}, "must differ"),
        ("a", {"path": "direct", "mediators": "c"}, "must lie on one"),
        ("a", {"path": "direct", "graph": None}, "needs mediators"),
        ("m", {"path": "indirect"}, "no mediator"),
    ],
)
def test_invalid_options_are_refused(data, cause, options, message):
    with pytest.raises(pplci.PplciError, match=message):
        pose_question(data, cause, **options)


@pytest.mark.parametrize("method", ["experiment", "ancestral", "two-stage", "dual", "learn-then-fit", "bootstrap"])
def test_methods_for_total_effects_refuse_compound_estimands(method):
    data = pplci.read("examples/trial.csv", intervention="do")
    with pytest.raises(pplci.NotApplicableError):
        pplci.effect(data, "dose", "response", mediators="marker", path="direct", method=method)
    with pytest.raises(pplci.NotApplicableError):
        pplci.effect(data, ["dose", "marker"], "response", contrast=((0, 0), (1, 1)), method=method)
