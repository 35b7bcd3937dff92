"""Full disks, damaged caches and lost workers give a message or an answer, and leave nothing behind."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import pplci
from pplci import progress
from pplci.cli import main
from pplci.files import write_text
from tests.support.paths import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full, resource limits and signals")

TRIAL = str(ROOT / "examples" / "trial.csv")
QUESTION_ARGUMENTS = [TRIAL, "--intervention", "do", "--cause", "dose", "--outcome", "response"]
STUDY = {"model": "M2.1", "n": 50, "observational": 0.5}


def run_in_subprocess(*arguments, environment=None, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"} | options
    return subprocess.run([sys.executable, *arguments], env=os.environ | (environment or {}), **options)


def test_a_full_device_is_one_line():
    with open("/dev/full", "w") as full:
        done = run_in_subprocess("-m", "pplci", "models", stdout=full)
    assert (done.returncode, done.stderr) == (2, "pplci: Cannot go on with the output: No space left on device.\n")


@pytest.fixture
def small_files():
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limited(job):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            job()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return limited


def test_draws_past_a_size_limit_leave_the_old_file(small_files, tmp_path):
    pytest.importorskip("h5py")
    posterior, path = pplci.posterior(pplci.read(TRIAL, intervention="do"), "dose", "response"), tmp_path / "draws.nc"
    path.write_text("old")
    with pytest.raises(pplci.PplciError, match="File too large"):
        small_files(lambda: posterior.to_netcdf(path))
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("option, name", [("--out", "sets.xlsx"), ("--out", "sets.parquet"), ("--plot", "sets.pdf")])
def test_any_format_past_a_size_limit_gives_a_message(small_files, tmp_path, capsys, option, name):
    small_files(lambda: main(["effects", *QUESTION_ARGUMENTS[:3], option, str(tmp_path / name)]))
    assert capsys.readouterr().err.splitlines()[-1].startswith("pplci: Cannot write") and not list(tmp_path.iterdir())


def test_a_replaced_file_stays_private_and_a_read_only_one_stays(tmp_path, monkeypatch):
    path = tmp_path / "sets.csv"
    path.touch(0o600)
    write_text(path, "new")
    assert path.stat().st_mode & 0o777 == 0o600
    monkeypatch.setattr(os, "access", lambda arguments, mode: arguments != path)
    with pytest.raises(pplci.PplciError, match="the file is read-only"):
        write_text(path, "newer")


def test_a_journal_that_cannot_grow_says_how_to_resume(small_files, tmp_path):
    whole = pplci.run_study(STUDY, replications=20, workers=1)
    with pytest.raises(pplci.PplciError, match="goes on where it stopped"):
        small_files(lambda: pplci.run_study(STUDY, tmp_path, replications=20, workers=1))
    assert pplci.run_study(STUDY, tmp_path, replications=20, workers=1).equals(whole)


def test_a_read_only_directory_is_refused_before_the_work(tmp_path, monkeypatch):
    # Permissions do not bind root, who may be running the tests.
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != tmp_path)
    with pytest.raises(pplci.PplciError, match="is read-only"):
        pplci.run_study(STUDY, tmp_path, replications=10**6)


def test_the_answer_is_the_same_without_compilation():
    arguments = ["-m", "pplci", "effect", *QUESTION_ARGUMENTS, "--confounding", "none", "--csv"]
    done = run_in_subprocess(*arguments, environment={"NUMBA_DISABLE_JIT": "1"})
    expected = pplci.effect(pplci.read(TRIAL, intervention="do"), "dose", "response", pplci.Model(confounding="none"))
    assert (done.returncode, done.stderr) == (0, "") and expected.text in done.stdout


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_kernel_cache_is_rebuilt(suffix, tmp_path, monkeypatch):
    (tmp_path / "doubling.py").write_text("def double(x):\n    return 2 * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "doubling", raising=False)
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    from doubling import double

    from pplci.numerics.kernel import kernel

    kernel(double)(1)
    [cached] = tmp_path.rglob(f"*.{suffix}")
    cached.write_bytes(cached.read_bytes()[:40])
    assert kernel(double)(2) == 4
    again = kernel(double)
    assert again(3) == 6 and again.dispatcher.stats.cache_hits


class CrashingMethod:
    name, guarantee = "dying", "none"

    def objection(self, question):
        os.kill(os.getpid(), 9)

    solve = objection


def test_a_lost_local_worker_says_how_to_resume():
    with pytest.raises(pplci.PplciError, match="goes on where it stopped"):
        pplci.run_study(STUDY | {"n": [50, 60]}, replications=10, workers=2, extra_methods=[CrashingMethod()])


@pytest.fixture
def cluster():
    from distributed import LocalCluster

    addresses = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, protocol="tcp", **addresses) as cluster:
        yield cluster


@pytest.mark.parametrize("version, message", [("0.0.1", "has pplci 0.0.1"), (None, "has no pplci")])
def test_a_cluster_with_another_version_is_refused(cluster, monkeypatch, version, message):
    monkeypatch.setattr(pplci, "__version__", version)
    with pytest.raises(pplci.PplciError, match=message):
        pplci.run_study(STUDY, replications=10, scheduler=cluster.scheduler_address)


def test_a_lost_scheduler_says_how_to_resume(cluster, tmp_path):
    def close_it():
        while not (tmp_path / "journal.jsonl").exists():
            time.sleep(0.005)
        cluster.close()

    threading.Thread(target=close_it, daemon=True).start()
    with pytest.raises(pplci.PplciError, match="goes on where it stopped"):
        pplci.run_study(STUDY, tmp_path, replications=200_000, scheduler=cluster.scheduler_address)


def test_nested_loops_move_one_bar(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_LOG_REFRESH_SECONDS", 0)
    for _ in progress.track_progress(range(2), "Whole", 2, in_log=True):
        list(progress.track_progress(range(2), "Part", 2, in_log=True))
    shown = capsys.readouterr().err
    assert "Part" not in shown and all(f"Whole: {share:>3}%" in shown for share in (25, 50, 75, 100))


def test_a_job_keeps_one_bar_through_its_loops_and_between_them(monkeypatch, capsys):
    for name, seconds in {"DELAY_SECONDS": 0, "_TERMINAL_REFRESH_SECONDS": 0}.items():
        monkeypatch.setattr(progress, name, seconds)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    shown, deadline = "", time.monotonic() + 20
    with progress.show_progress("Job"):
        for label in ("First", "Second"):
            list(progress.track_progress(range(2), label, 2))
        while "Job [" not in shown.partition("Second")[2] and time.monotonic() < deadline:
            shown += capsys.readouterr().err
            time.sleep(0.005)
    assert all(text in shown for text in ("First:  50%", "Second: 100%", "Job [")) and "\n" not in shown
