"""Studies and plans."""

import itertools
import math
import subprocess
import sys
import threading
import time
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pplci
from pplci.methods.runner import METHODS, run_method
from pplci.study import workers
from pplci.study.setting import Setting
from pplci.study.study_file import StudyFile
from tests.support.paths import ROOT, TESTS
from tests.support.systems import CLASSICAL, assert_same_set, build_dataset, simulate_triangle

STUDIES = sorted((ROOT / "examples" / "studies").glob("*.toml"))
THESIS_ROWS = {"thesis-2d": 180, "thesis-3d": 108}
SMALL = (
    'model = "M2.1"\nweight = [0, 0.5]\nn = [40, 80]\nobservational = 0.5\nmethods = ["two-stage", "split", "dual"]\n'
)


@pytest.fixture
def study(tmp_path):
    (tmp_path / "study.toml").write_text(SMALL)
    return tmp_path / "study.toml"


@pytest.mark.parametrize(
    ("method", "variances"),
    [
        *itertools.product(
            ["auto", "experiment", "ancestral", "two-stage", "split", "lrt", "dual", "learn-then-fit"],
            ["unequal", "equal"],
        ),
        ("dual", "partial"),
    ],
)
def test_a_batch_gives_each_replicates_own_set(method, variances):
    fields = {
        "size": 4,
        "n": 80,
        "observational": 1 if method == "dual" else 0.5,
        "assume": {"variances": variances},
    }
    question, *_ = Setting(StudyFile(**fields).expand()[0], Path()).draw(12, 0.05, np.random.default_rng(0))
    batch = run_method(METHODS[method], question)
    for number in range(12):
        options = {"method": method, "random_seed": question.random_seed}
        alone = pplci.effect(question.data.replicate(number), "X1", "X4", question.model, **options)
        assert_same_set(alone, batch.merged.endpoints[batch.merged.key == number], batch.zero[number, 0])
        assert batch.widths[number, 0] == pytest.approx(np.ptp(alone.hull))


def test_a_known_graph_has_exactly_its_level():
    study = {"model": "M3.1", "n": 12, "assume": {"graph": True}, "replications": 20_000}
    row = pplci.run_study(study, workers=1, extra_methods=[CLASSICAL]).iloc[0]
    assert row["coverage"] == pytest.approx(0.95, abs=0.005)
    assert row["coverage_error"] == pytest.approx(np.sqrt(0.95 * 0.05 / 20_000), rel=0.05)


def test_results_figures_and_any_number_of_workers(study, tmp_path):
    alone = pplci.run_study(study, tmp_path / "one", replications=1500, workers=1)
    pplci.run_study(study, tmp_path / "two", replications=1500, workers=2)
    assert (tmp_path / "one" / "results.csv").read_bytes() == (tmp_path / "two" / "results.csv").read_bytes()
    assert {"coverage.png", "width.png", "contains_zero.png"} < {file.name for file in (tmp_path / "one").iterdir()}
    assert len(alone) == 12
    assert alone.query("method != 'dual'")["coverage"].min() > 0.94
    assert alone.query("method == 'dual'")["note"].str.contains("observational rows only").all()


def test_a_killed_study_resumes_with_nothing_lost(study, tmp_path, monkeypatch):
    journal = tmp_path / "out" / "journal.jsonl"
    command = f"-m pplci study {study} --out {journal.parent} --replications 20000 --workers 1"
    with subprocess.Popen([sys.executable, *command.split()]) as process:
        while process.poll() is None and (not journal.exists() or journal.read_text().count("\n") < 5):
            time.sleep(0.005)
        process.kill()
    journal.write_bytes(journal.read_bytes()[:-7])
    saved, performed, perform = journal.read_text().count("\n") - 1, [], workers.run_task
    monkeypatch.setattr(workers, "run_task", lambda task: performed.append(task) or perform(task))
    resumed = pplci.run_study(study, journal.parent, replications=20_000, workers=1)
    assert 0 < len(performed) == 80 - saved < 80
    pd.testing.assert_frame_equal(resumed, pplci.run_study(study, replications=20_000, workers=1))


def test_dask_survives_a_killed_worker(study, tmp_path):
    from distributed import Client, LocalCluster

    journal, killed = tmp_path / "out" / "journal.jsonl", []
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:

        def kill_one():
            while not journal.exists():
                time.sleep(0.005)
            next(iter(cluster.workers.values())).process.process._process.kill()
            killed.append(journal.read_text().count("\n"))

        threading.Thread(target=kill_one, daemon=True).start()
        actual = pplci.run_study(study, journal.parent, replications=20_000, scheduler=cluster.scheduler_address)
        by_client = pplci.run_study(study, replications=50, scheduler=client)
    assert 0 < killed[0] < 80
    pd.testing.assert_frame_equal(actual, pplci.run_study(study, replications=20_000, workers=1))
    pd.testing.assert_frame_equal(by_client, pplci.run_study(study, replications=50, workers=1))


def count_expected_rows(path):
    """Counted from the file's text: a row for each combination of alternatives, pair and method."""
    study = tomllib.loads(path.read_text("utf-8"))
    crossed = "model size edge_probability weight noise n observational do_mean do_sd methods pairs".split()  # noqa: SIM905
    rows = 0
    for block in study.get("settings", [{}]):
        fields = study | block
        lists = [fields[name] for name in crossed if isinstance(fields.get(name), list)]
        if "sd" in fields and isinstance(fields["sd"][0], list):
            lists.append(fields["sd"])
        rows += math.prod(map(len, lists))
    return rows


@pytest.mark.parametrize("path", [*STUDIES, TESTS / "stored" / "study-format-1.toml"], ids=lambda p: p.stem)
def test_example_studies_run(path):
    results = pplci.run_study(path, replications=1, workers=1)
    assert results["coverage"].notna().any()
    assert len(results) == count_expected_rows(path)
    if path.stem in THESIS_ROWS:
        assert len(results) == THESIS_ROWS[path.stem]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": 1}, r"n\.0"),
        ({"methods": "spilt"}, "Did you mean 'split'"),
        ({"replicatoins": 5}, "Did you mean 'replications'"),
        ({"settings": [{"assume": {"teirs": 2}}]}, r"settings\.0\.assume\.teirs: .* Did you mean 'tiers'"),
        ({"size": 3}, "either a model"),
        ({"pairs": [["X1", "X7"]]}, "'X7'"),
        ({"figures": [{"name": "../up", "y": "width", "x": "n"}]}, r"figures\.0\.name"),
    ],
)
def test_mistakes_in_a_study_are_named(change, message):
    with pytest.raises(pplci.PplciError, match=message):
        pplci.run_study({"model": "M2.1"} | change)


@pytest.mark.parametrize(
    ("name", "misspelled", "right"),
    [
        ("Do", "maen", "mean"),
        ("Soft", "shfit", "shift"),
        ("simulate", "seed", "random_seed"),
        ("plan", "desings", "designs"),
        ("run_study", "wokers", "workers"),
    ],
)
def test_a_misspelled_option_is_answered_with_the_right_one(name, misspelled, right):
    with pytest.raises(pplci.PplciError, match=f"{name} has no option '{misspelled}'.*'{right}'"):
        getattr(pplci, name)(**{misspelled: 1})


def test_a_plan_matches_the_width_that_theory_gives():
    designs = {"set the cause": [pplci.Do("X1", 400, sd=2)], "watch": [pplci.Do((), 400)]}
    table = (
        pplci.plan(pplci.Model.load("M2.1"), "X1", "X2", 400, designs=designs, method=CLASSICAL)
        .to_frame()
        .set_index("design")
    )
    assert list(table.index) == ["set the cause", "watch"]
    assert table["width"].tolist() == pytest.approx([2 * 2.06 / (2 * 20), 0.5 + 1.966 / 20], rel=0.02)
    assert table["excludes_zero"].tolist() == [1, 0]


def test_doubt_about_the_graph_counts_in_a_plan_from_pilot_data():
    pilot = build_dataset(simulate_triangle().query("do == ''")[["X1", "X2", "do"]])
    plan = pplci.plan(pilot, "X1", "X2", 500, method="two-stage")
    assert plan.best[-1].targets == ("X1",)
    assert sum(arm.rows for arm in plan.best) == 500
    assert plan.to_frame()["excludes_zero"][0] == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize(
    "setting, message",
    [
        ({"size": 3, "noise": "bernoulli", "contrast": [0, 1]}, "need a model"),
        ({"model": "M2.1", "noise": "poisson"}, "needs a contrast"),
        ({"size": 3, "weight_range": [1, 0.5]}, "lowest weight first"),
        ({"model": "M2.1", "hidden": ["X1", "X2"]}, "not hidden"),
    ],
)
def test_a_setting_without_a_true_effect_is_refused(setting, message):
    with pytest.raises(pplci.ModelError, match=message):
        pplci.run_study(setting, workers=1)
