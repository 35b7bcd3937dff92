"""The TOML format of model files."""

import pytest

import pplci
from tests.support.paths import TESTS
from tests.support.systems import simulate_triangle


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('varainces = "equal"', "variances"),
        ("[priors]\nstrenght = 1", "strength"),
        ("[nodes.parameters]\nwieghts = {}", "weights"),
        ("[nodes.b.parameters.half]\nlowr = 0", "lower"),
    ],
)
def test_a_misspelled_field_suggests_the_correct_one(tmp_path, text, expected):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(pplci.ModelError, match=f"no such field. Did you mean '{expected}'"):
        pplci.Model.load(tmp_path / "a.toml")


def test_a_stored_model_loads_and_a_saved_fit_round_trips(tmp_path):
    model = pplci.Model.load(TESTS / "stored" / "model-format-1.toml")
    fitted = pplci.fit(pplci.simulate(model, 3000), model)
    assert fitted.graph.nodes["score"]["values"]["square"] == pytest.approx(0.3, abs=0.02)
    assert fitted.graph.edges["event", "visits"]["weight"] == pytest.approx(0.7, abs=0.1)
    fitted.save(tmp_path / "fit.toml")
    restored = pplci.Model.load(tmp_path / "fit.toml")
    assert dict(restored.graph.nodes) == dict(fitted.graph.nodes)
    assert pplci.simulate(restored).to_frame().equals(pplci.simulate(fitted).to_frame())


def test_a_saved_fit_round_trips_names_that_need_quoting(tmp_path):
    cause, outcome = "bp.sys = 'µ' # [1]", "p44/42"
    frame = simulate_triangle().query("do == ''").rename(columns={"X1": cause, "X2": outcome})
    fitted = pplci.fit(frame[[cause, outcome]], pplci.Model([(cause, outcome)]))
    fitted.save(tmp_path / "fit.toml")
    restored = pplci.Model.load(tmp_path / "fit.toml")
    assert dict(restored.graph.nodes) == dict(fitted.graph.nodes)
    assert dict(restored.graph.edges) == dict(fitted.graph.edges)
