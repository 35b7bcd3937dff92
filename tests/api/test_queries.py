"""Joint and natural effects through `posterior`, `compare`, reports and the command line."""

import json

import numpy as np
import pytest

import pplci
from pplci.cli import main
from tests.support.counterfactuals import QUERIES, draw_structural_system

GRAPH = "dose -> marker -> response; dose -> response; age -> dose; age -> response"


def test_one_posterior_sample_answers_every_query():
    rng = np.random.default_rng(0)
    system = draw_structural_system(rng, is_linear=True)
    data, model = pplci.Dataset(system.draw_frame(5000, rng)), system.build_model()
    first = pplci.posterior(data, "c", "m1", model)
    for cause, options in QUERIES.values():
        result = first.effect(cause, "y", **options)
        truth = np.diff(system.simulate_outcomes(cause, options, 10, rng).mean(axis=1)).item()
        assert result.draws.mean() == pytest.approx(truth, abs=4 * result.draws.std())
        np.testing.assert_array_equal(result.draws, pplci.posterior(data, cause, "y", model, **options).draws)


def test_a_posterior_with_an_interaction_agrees_with_the_likelihood_ratio():
    rng = np.random.default_rng(1)
    system = draw_structural_system(rng, is_linear=True)
    system.coefficients["y"]["x:m1"] = 0.7
    data, model = pplci.Dataset(system.draw_frame(1000, rng)), system.build_model()
    total = pplci.posterior(data, "x", "y", model, contrast=(0, 1), draws=100)
    parts = [total.effect("x", "y", contrast=(0, 1), mediators="m1", path=path) for path in ("direct", "indirect")]
    np.testing.assert_allclose(parts[0].draws + parts[1].draws, total.draws, atol=0.02)
    cause, options = QUERIES["indirect through the first"]
    expected = pplci.effect(data, cause, "y", model, method="lrt", **options)
    assert parts[1].draws.mean() == pytest.approx(expected.estimate, abs=0.3 * expected.standard_error)
    assert parts[1].draws.std() == pytest.approx(expected.standard_error, rel=0.15)


def test_another_query_on_an_unknown_graph_has_its_own_probability_of_zero():
    data = pplci.read("examples/trial.csv", intervention="do")
    first = pplci.posterior(data, "dose", "response")
    expected = pplci.posterior(data, "response", "dose").probability_zero
    assert first.effect("response", "dose").probability_zero == pytest.approx(expected, abs=0.02)
    joint = first.effect(["age", "marker"], "response", contrast=((0, 0), (0, 1)))
    assert joint.probability_zero == pytest.approx(np.mean(joint.draws == 0))


def test_a_comparison_and_its_report_name_the_effect(tmp_path):
    data = pplci.read("examples/trial.csv", intervention="do")
    comparison = pplci.compare(data, "dose", "response", GRAPH, path="indirect")
    assert {"lrt", "split"} <= comparison.sets.keys() and comparison.posterior and "two-stage" in comparison.skipped
    comparison.report(tmp_path / "report.html")
    for text in (str(comparison), (tmp_path / "report.html").read_text("utf-8")):
        assert "natural indirect effect of dose on response through marker" in text
        assert "total effect of dose" not in text


@pytest.mark.parametrize("command", [["effect", "--method", "lrt"], ["posterior"]])
def test_commands_take_several_causes_and_mediators(command, capsys):
    def run_command(*options):
        common = ["examples/trial.csv", "--intervention", "do", "--graph", GRAPH, "--outcome", "response", "--json"]
        assert main([*command, *common, "--cause", "dose", *options]) == 0
        return json.loads(capsys.readouterr().out)

    joint = run_command("--cause", "marker", "--contrast", "0,2", "1,2")
    direct = run_command("--mediators", "marker", "--path", "direct")
    assert (joint["causes"], joint["contrast"]) == (["dose", "marker"], [[0, 2], [1, 2]])
    assert (direct["path"], direct["mediators"]) == ("direct", ["marker"])
    np.testing.assert_allclose(joint["intervals"], direct["intervals"])
