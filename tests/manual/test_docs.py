"""Every snippet of the manual runs, and so do the examples that need no outside data."""

import glob
import re
import runpy
import shlex
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import pplci
from pplci.cli import main
from pplci.cli.parser import build_parser
from tests.support.paths import ROOT

# A block marked "console" is a long measurement, which is only parsed.
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in MANUAL if BLOCK.search(page.read_text("utf-8"))]


@pytest.fixture(autouse=True)
def copy_examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


def parse_commands(block):
    for line in re.findall(r"pplci (.*)", block.replace("\\\n", " ")):
        yield [found for word in shlex.split(line) for found in sorted(glob.glob(word)) or [word]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets(page):
    if 'to_netcdf("' in page.read_text("utf-8"):
        pytest.importorskip("h5py")
    names = {}
    for language, block in BLOCK.findall(page.read_text("utf-8")):
        assert language in ("python", "sh", "console", "toml", "text")
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        elif language == "toml":
            Path("snippet.toml").write_text(block)
            assert len(pplci.simulate(pplci.Model.load("snippet.toml"))) == 1000
        for words in parse_commands(block) if language in ("sh", "console") else ():
            assert main(words) == 0 if language == "sh" else build_parser().parse_args(words)


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("categorical_mediator", "effect of woman"),
        ("censored_outcome", "effect of treated on min(months, 36)"),
        ("multilevel", "sd[school:tutored]"),
        ("custom_noise", "SkewNormal: ["),
        ("dose_response", "posterior"),
        ("new_method", "unadjusted"),
        ("pymc_model", "rests on the priors"),
    ],
)
def test_examples(script, printed, capsys):
    assert printed in run_example(script, capsys)


def run_example(script, capsys):
    assert len(Path(f"examples/{script}.py").read_text("utf-8").splitlines()) < 40
    runpy.run_path(f"examples/{script}.py")
    return capsys.readouterr().out


def learn_then_fit_coverage(weight, replications=20_000):
    """The example's setting, without pplci: 40 observational rows, 30 that set the cause and 30 the outcome."""
    cause, noise = np.random.default_rng(0).standard_normal((2, replications, 100))
    cause_is_free, outcome_is_free = np.r_[:40, 70:100], np.r_[:70]
    outcome = noise.copy()
    outcome[:, outcome_is_free] += weight * cause[:, outcome_is_free]

    def correlation(rows):
        return stats.pearsonr(cause[:, rows], outcome[:, rows], axis=1).statistic

    # Either edge would be fitted to 70 rows, so the likelihood prefers the one with the stronger correlation.
    forward = correlation(outcome_is_free)
    right_order = abs(forward) > abs(correlation(cause_is_free))
    ratio = outcome[:, outcome_is_free].std(axis=1) / cause[:, outcome_is_free].std(axis=1)
    half_width = stats.t.ppf(0.975, 68) * ratio * np.sqrt((1 - forward**2) / 68)
    return np.mean(right_order & (abs(forward * ratio - weight) <= half_width))


def test_the_example_shows_that_learning_then_fitting_undercovers(capsys):
    _, *rows = map(str.split, run_example("learn_then_fit", capsys).splitlines())
    coverage = {(method, float(weight)): float(covered) for _, weight, method, covered, *_ in rows}
    for weight in (0.1, 0.2, 0.5):
        # Three standard errors of the difference, for 5,000 and 20,000 replications at a coverage of one half.
        assert coverage["learn-then-fit", weight] == pytest.approx(learn_then_fit_coverage(weight), abs=0.024)
        assert coverage["two-stage", weight] > 0.94


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_links_and_pictures_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_prose(target), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def read_prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def test_the_reference_names_everything(capsys):
    api, listed = ((ROOT / "docs" / name).read_text("utf-8") for name in ("api.md", "commands.md"))
    for name in set(pplci.__all__) - {"__version__"}:
        assert getattr(pplci, name)
        assert re.search(rf"`{name}\b", api), name
        assert f"::: pplci.{name}" in api.splitlines()
    commands = re.findall(r"`pplci ([a-z]+)`", listed)
    assert commands
    for command in commands:
        with pytest.raises(SystemExit) as exit_info:
            main([command, "--help"])
        assert exit_info.value.code == 0, f"unknown command {command!r}"
        for option in set(re.findall(r"\[(--[\w-]+)", capsys.readouterr().out)):
            assert f"`{option}" in listed


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_source_paths_exist(page):
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text("utf-8"))
    assert not [path for path in paths if not (ROOT / path).exists() and not (ROOT / "pplci" / path).exists()]
