"""A study's table of results, and its figures."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from pplci.errors import ModelError, suggest_name
from pplci.files import write_atomically
from pplci.study.scores import Measures, sum_scores
from pplci.study.study_file import CROSSED_FIELDS, MAIN_MEASURES, Figure
from pplci.study.tasks import Task, TaskResult

Row = dict[str, object]


def build_results_table(tasks_by_setting: list[list[Task]], results: Mapping[str, TaskResult]) -> pd.DataFrame:
    """A row for each setting, pair and method. Empty columns are left out, except the main measures."""
    rows = [row for tasks in tasks_by_setting for row in _build_setting_rows(tasks, results)]
    table = pd.DataFrame(rows).dropna(axis=1, how="all")
    return table.assign(**{name: np.nan for name in MAIN_MEASURES if name not in table})


def _build_setting_rows(tasks: list[Task], results: Mapping[str, TaskResult]) -> list[Row]:
    first = tasks[0]
    fields = first.setting.fields
    description: Row = {"label": fields.label or None}
    description |= {name: _format_cell(getattr(fields, name)) for name in CROSSED_FIELDS}
    finished = [results[task.key] for task in tasks]
    measured = {method.name: _compute_measures(method.name, finished, first) for method in first.methods}
    return [
        description | {"cause": cause, "outcome": outcome, "alpha": first.alpha, "method": method} | by_pair[number]
        for number, (cause, outcome) in enumerate(first.setting.pairs)
        for method, by_pair in measured.items()
    ]


def _compute_measures(method: str, finished: list[TaskResult], task: Task) -> list[Row]:
    """A method that refused any batch gets its reason in place of measures."""
    scores = []
    for result in finished:
        score_or_refusal = result[method]
        if isinstance(score_or_refusal, str):
            return [{"replications": 0, "note": score_or_refusal} for _ in task.setting.pairs]
        scores.append(np.array(score_or_refusal))
    rows = []
    for sums in sum_scores(scores):
        row: Row = {"replications": int(sums.sets), **Measures.from_sums(sums)._asdict()}
        if not task.setting.fields.check:
            del row["check_failed"], row["check_failed_error"]
        rows.append(row)
    return rows


def _format_cell(value: object) -> object:
    """A mapping or a list of numbers becomes text."""
    if isinstance(value, dict):
        return " ".join(f"{name}={entry}" for name, entry in value.items())
    if isinstance(value, list):
        return " ".join(f"{entry:g}" for entry in value)
    return value


_COLUMNS = ("label", *CROSSED_FIELDS, "pair", "method")
_DOTS_PER_INCH = 110


def require_known_columns(figures: list[Figure]) -> None:
    for figure in figures:
        for name in (figure.x, *(figure.lines or ()), *(figure.panels or ()), *figure.where):
            if name not in _COLUMNS:
                raise ModelError(f"figures.{figure.name}: there is no column {name!r}. {suggest_name(name, _COLUMNS)}")


def write_figures(results: pd.DataFrame, figures: list[Figure], directory: Path) -> None:
    """Save each figure that has anything to show. If none is declared, draw the main measures."""
    from pplci.report.canvas import create_offscreen_figure
    from pplci.report.study_plots import plot_study

    results = results.assign(pair=results["cause"] + " → " + results["outcome"])
    results = results.assign(**{name: "" for name in _COLUMNS if name not in results})
    for figure in figures or _build_default_figures(results):
        if figure.y not in results:
            continue
        matches = (results[list(figure.where)] == pd.Series(figure.where, dtype=object)).all(axis=1)
        shown = results[matches].dropna(subset=figure.y)
        if shown.empty:
            continue
        lines, panels = _assign_lines_and_panels(shown, figure)
        canvas = create_offscreen_figure()
        plot_study(shown, figure.y, figure.x, lines, panels, heading=figure.title, figure=canvas)
        with write_atomically(directory / f"{figure.name}.png") as temporary_path:
            canvas.savefig(temporary_path, dpi=_DOTS_PER_INCH)


def _find_varying_columns(results: pd.DataFrame) -> list[str]:
    return [name for name in _COLUMNS if results[name].nunique(dropna=False) > 1]


def _build_default_figures(results: pd.DataFrame) -> list[Figure]:
    varying = _find_varying_columns(results)
    x = next((name for name in ("label", "n", *varying) if name in varying), "method")
    return [Figure(name=simulate_design, y=simulate_design, x=x) for simulate_design in MAIN_MEASURES]


def _assign_lines_and_panels(shown: pd.DataFrame, figure: Figure) -> tuple[list[str], list[str]]:
    """Any other column that varies, and would make points overlap, gets lines or panels of its own."""
    lines = list(figure.lines or ())
    panels = list(figure.panels or ())
    # Methods and designs are best compared within one panel, so they are assigned to lines first.
    for name in sorted(_find_varying_columns(shown), key=lambda name: name not in ("method", "observational")):
        used = [figure.x, *lines, *panels]
        if name in used or len(shown[[*used, name]].drop_duplicates()) == len(shown[used].drop_duplicates()):
            continue
        if lines:
            panels.append(name)
        else:
            lines.append(name)
    return lines, panels
