"""Write a result to the outputs that the options name."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from pplci.bayes.summaries import require_netcdf_output
from pplci.cli.views import WithPvalues
from pplci.errors import PplciError
from pplci.files import require_html_suffix, require_writable, write_atomically, write_text
from pplci.io.tables.formats.registry import list_data_files
from pplci.progress import hide_progress
from pplci.report.spreadsheet import TABLE_WRITERS, format_csv, write_table
from pplci.results.effects import Effects, iterate_tables

_IMAGE_SUFFIXES = (".png", ".svg", ".pdf")
_DOTS_PER_INCH = 144
_TEXT_SUFFIXES = ("", ".txt", ".text", ".log", ".out", ".md")
"""A file with one of these suffixes gets the printed text."""


def require_safe_outputs(options: Namespace) -> None:
    """Before any work: every output can be written, and is neither an input nor another output."""
    given = vars(options)
    inputs = [file for source in given.get("data", ()) for file in list_data_files(source)]
    inputs += [Path(given[name]) for name in ("model", "truth", "source") if given.get(name)]
    outputs = [Path(given[name]) for name in ("out", "plot", "report", "netcdf") if given.get(name)]
    for output in outputs:
        require_writable(output, inputs)
    if len({output.resolve() for output in outputs}) < len(outputs):
        raise PplciError("Two outputs have the same name. Give each its own.")
    if given.get("plot") and Path(options.plot).suffix.lower() not in _IMAGE_SUFFIXES:
        raise PplciError(f"--plot needs a name that ends in {', '.join(_IMAGE_SUFFIXES)}.")
    if given.get("report"):
        require_html_suffix(options.report)
    if given.get("netcdf"):
        require_netcdf_output(options.netcdf)
    if given.get("out"):
        _require_known_format(options)


def _require_known_format(options: Namespace) -> None:
    requested = [f".{flag}" for flag in ("json", "csv") if getattr(options, flag, False)]
    by_command = {"fit": [".json", ".toml"], "simulate": [*TABLE_WRITERS]}
    suffixes, suffix = requested or by_command.get(options.command, [".json", *TABLE_WRITERS]), Path(options.out).suffix
    if suffix.lower() not in (*suffixes, *_TEXT_SUFFIXES):
        given = f"With --{requested[0][1:]}, --out" if requested else f"For {options.command}, --out"
        raise PplciError(f"{given} cannot write {suffix}. End the name with {', '.join(suffixes)} or .txt.")


def print_message(message: str) -> None:
    with hide_progress():
        print(message, file=sys.stderr, flush=True)


def write_output(text: str, path: str | None = None) -> None:
    """To a file, or without one to standard output."""
    if path:
        write_text(path, text)
    else:
        with hide_progress():
            print(text, end="", flush=True)


def write_output_table(parts: Iterable[pd.DataFrame], path: str | None) -> None:
    """In the format that the file's name ends with, and otherwise as CSV."""
    if path and Path(path).suffix.lower() in TABLE_WRITERS:
        write_table(path, parts)
    else:
        write_output("".join(format_csv(part, header=number == 0) for number, part in enumerate(parts)), path)


def write_result(result: Any, options: Namespace) -> None:
    """Write the result, and the plot and report that were asked for. A command offers only what its result has."""
    _write_formatted(result, _get_format_suffix(options), options.out, getattr(options, "pvalue", False))
    if getattr(options, "plot", None):
        _save_plot(result.plot, options.plot)
    # The report of one set is a comparison, which its command makes.
    if getattr(options, "report", None) and hasattr(result, "report"):
        result.report(options.report)


def _get_format_suffix(options: Namespace) -> str:
    if options.json:
        return ".json"
    if getattr(options, "csv", False):
        return ".csv"
    return Path(options.out or "").suffix.lower()


def _write_formatted(result: Any, suffix: str, path: str | None, pvalue: bool) -> None:
    shown = WithPvalues(result) if pvalue else result
    if suffix == ".json":
        write_output(json.dumps(shown.to_dict(), indent=2, ensure_ascii=False, allow_nan=False) + "\n", path)
    elif suffix in TABLE_WRITERS:
        write_output_table(iterate_tables(result, pvalue) if isinstance(result, Effects) else [shown.to_frame()], path)
    elif suffix == ".toml":
        result.save(path)
    else:
        write_output(f"{shown}\n", path)


def _save_plot(plot: Callable[..., object], path: str) -> None:
    from pplci.report.canvas import render_image

    # matplotlib crashes if writing a PDF fails, so it writes only to memory.
    content, _ = render_image(plot, Path(path).suffix[1:], _DOTS_PER_INCH)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
