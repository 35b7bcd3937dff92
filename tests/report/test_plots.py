"""Plots draw names as text, and keep them within the figure."""

import io

import matplotlib.pyplot as plt
import pytest
from matplotlib.axes import Axes
from matplotlib.font_manager import FontEntry, fontManager
from matplotlib.text import Text

import pplci
from pplci.report.canvas import create_offscreen_figure, shorten_name
from tests.support.special_names import DATA, FORMULA, MARKUP, NAMES, TEX
from tests.support.systems import simulate_triangle

LONG_NAMES = {name: f"ENSG00000141510_systolic_blood_pressure_in_mmHg_at_the_visit_{name}" for name in NAMES}


@pytest.mark.parametrize(
    "plot",
    [
        lambda c: c.plot(),
        lambda c: c.lead.plot(),
        lambda c: c.sets["lrt"].plot_profile(),
        lambda c: c.posterior.plot(),
        lambda c: c.posterior.plot_predictive(),
        lambda c: pplci.effects(DATA).plot(),
        lambda c: pplci.effects(DATA).plot_graph(),
        lambda c: pplci.draw([(MARKUP, TEX), (TEX, FORMULA)], TEX),
        lambda c: pplci.check(DATA).plot()[0],
        lambda c: pplci.plan(DATA, MARKUP, TEX, 40, replications=10).plot(),
    ],
)
def test_plots_return_axes_and_draw_names_as_text(comparison, plot):
    ax = plot(comparison)
    assert isinstance(ax, Axes)
    ax.figure.savefig(io.BytesIO())
    labels = [text for text in ax.figure.findobj(Text) if TEX in text.get_text().replace("\n", " ")]
    assert labels
    assert not any(label.get_parse_math() for label in labels)
    plt.close(ax.figure)


@pytest.mark.parametrize(
    "plot",
    [
        lambda data, ax: pplci.effect(data, LONG_NAMES["X1"], LONG_NAMES["X3"], by="site").plot(ax),
        lambda data, ax: pplci.effects(data).plot(ax),
        lambda data, ax: pplci.plan(
            pplci.fit(data).graph, LONG_NAMES["X1"], LONG_NAMES["X3"], 40, replications=10
        ).plot(ax),
    ],
)
def test_long_names_stay_within_the_figure_and_are_distinct(plot):
    frame = simulate_triangle(count=30).rename(columns=LONG_NAMES).replace(LONG_NAMES)
    frame["site"] = [f"{LONG_NAMES['X2']} and more, {row % 2}" for row in range(len(frame))]
    figure = create_offscreen_figure()
    ax = plot(pplci.Dataset(frame, intervention="do", covariates=["site"]), figure)
    figure.draw_without_rendering()
    for text in ax.findobj(lambda artist: isinstance(artist, Text) and "ENSG" in artist.get_text()):
        assert all(figure.bbox.contains(*corner) for corner in text.get_window_extent().corners())
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert len(set(labels)) == len(labels)


def test_a_shortened_name_keeps_its_prefix_and_suffix():
    assert [shorten_name("abcdefgh", length) for length in (8, 7, 6)] == ["abcdefgh", "abc…fgh", "abc…gh"]


def test_labels_fall_back_on_an_installed_font_for_other_scripts(monkeypatch):
    fallback_font = FontEntry(
        fname=fontManager.findfont("DejaVu Sans"), name="Malgun Gothic", weight=400, size="scalable"
    )
    monkeypatch.setattr(fontManager, "ttflist", [*fontManager.ttflist, fallback_font])
    families = pplci.draw("a -> b").texts[0].get_fontfamily()
    plt.close()
    assert families[0] == "sans-serif"
    assert "Malgun Gothic" in families
