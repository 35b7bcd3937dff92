"""The command line."""

import io
import json
import os
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest

import pplci
from pplci.cli import main
from tests.support.systems import build_dataset, simulate_random_frame, simulate_triangle

FRAME = simulate_triangle()
QUESTION_ARGUMENTS = "rows.csv --intervention do --cause X1 --outcome X3"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("rows.csv", index=False)

    def run(command, *more, status=0):
        assert main([*command.split(), *more]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def test_effect_in_each_format(run):
    expected = pplci.effect(build_dataset(FRAME), "X1", "X3", pplci.Model(variances="equal"), method="lrt", alpha=0.1)
    command = f"effect {QUESTION_ARGUMENTS} --method lrt --variances equal --alpha 0.1"
    assert run(command) == f"{expected}\n"
    printed = json.loads(run(f"{command} --json"))
    assert (printed["intervals"], printed["structural_zero"]) == ([pytest.approx(expected.intervals[0])], False)
    assert pd.read_csv(io.StringIO(run(f"{command} --csv")))["hull_low"][0] == pytest.approx(expected.hull[0])


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("effects rows.csv --intervention do --report page.html", "effects"),
        (f"effect {QUESTION_ARGUMENTS} --method split --repeats 3 --report page.html", "pieces"),
        (f"effect {QUESTION_ARGUMENTS} --model M3.1 --report page.html", "pieces"),
        (f"compare {QUESTION_ARGUMENTS} --tier X1 --tier X2,X3 --report page.html", "posterior"),
        (f"posterior {QUESTION_ARGUMENTS} --netcdf draws.nc", "probability_zero"),
        ("check rows.csv --intervention do", "findings"),
        (f"plan {QUESTION_ARGUMENTS} --budget 60 --replications 10 --can-set X1 --values X1=2~1", "designs"),
        ("plan --model M3.1 --cause X1 --outcome X3 --budget 60 --replications 10", "designs"),
    ],
)
def test_commands_write_what_they_are_asked(run, tmp_path, command, key):
    if "--netcdf" in command:
        pytest.importorskip("h5py")
    assert run(f"{command} --out out.json --plot plot.svg") == ""
    assert key in json.loads((tmp_path / "out.json").read_text("utf-8"))
    for name in {"plot.svg", "page.html", "draws.nc"} & {"plot.svg", *command.split()}:
        assert (tmp_path / name).stat().st_size > 5000
    assert not list(tmp_path.glob(".*"))


def test_simulate_fit_and_simulate_again(run):
    run("simulate M3.1 -n 3000 --do X2=2:50 --do X1=1~0.5;X3:60 --out drawn.csv")
    drawn = pd.read_csv("drawn.csv").fillna("").groupby("do")
    assert drawn.size().to_dict() == {"": 3000, "X1;X3": 60, "X2": 50}
    assert set(drawn.get_group("X2")["X2"]) == {2}
    assert drawn.get_group("X1;X3")["X1"].std() == pytest.approx(0.5, abs=0.15)
    run("fit drawn.csv --intervention do --out fitted.toml --graph", "X1 -> X2 -> X3; X1 -> X3")
    assert pplci.total_effects(pplci.Model.load("fitted.toml")).loc["X1", "X3"] == pytest.approx(0.5, abs=0.06)
    assert run("simulate fitted.toml -n 5").count("\n") == 6
    assert "five-node" in run("models")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("effect none.csv --cause a --outcome b", "no data file"),
        (f"effect {QUESTION_ARGUMENTS} --method dual", "two-stage"),
        (f"effect {QUESTION_ARGUMENTS} --model M9", "no file or bundled model"),
        (f"effect {QUESTION_ARGUMENTS} --out rows.csv", "is an input"),
        (f"effect {QUESTION_ARGUMENTS} --report ./rows.csv", "is an input"),
        (f"effect {QUESTION_ARGUMENTS} --out absent/out.json", "does not exist"),
        ("simulate M3.1 --do X1", "TARGETS:ROWS"),
        ("simulate M3.1 --do X9:5", "no variable 'X9'"),
        ("study rows.csv --out folder", "Not valid TOML"),
    ],
)
def test_errors_are_one_line_with_status_two(run, tmp_path, command, message):
    before = (tmp_path / "rows.csv").read_bytes()
    printed = run(command, status=2)
    assert message in printed.splitlines()[-1]
    assert (tmp_path / "rows.csv").read_bytes() == before


def test_closed_forms_load_no_heavy_library_and_print_no_warning(run):
    code = f"""
import sys, pplci.cli
assert "numpy" not in sys.modules
pplci.cli.main("effect {QUESTION_ARGUMENTS}".split())
assert not {{"pymc", "pytensor", "arviz", "matplotlib", "networkx", "scipy.optimize"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert all(line.startswith("pplci: compiling") for line in done.stderr.splitlines())


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_long_run_shows_a_bar_and_stops_on_ctrl_c(run):
    import fcntl
    import pty
    import struct
    import termios

    simulate_random_frame(0, 22, {(): 500}, 0).to_csv("wide.csv", index=False)
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    command = [sys.executable, "-m", "pplci", "effects", "wide.csv", "--intervention", "do"]
    process = subprocess.Popen(
        command, stderr=terminal, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    os.close(terminal)
    shown = b""
    while b"%|" not in shown:
        shown += os.read(screen, 1000)
    process.send_signal(signal.SIGINT)
    arguments = time.monotonic()
    assert process.wait(60) == 130
    assert time.monotonic() - arguments < 10


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_a_ctrl_c_that_python_drops_still_stops_the_run():
    code = """
import time, pplci.cli, pplci.cli.commands

class Callback:
    def __del__(self):
        raise KeyboardInterrupt

def run(options):
    Callback()
    for _ in range(2000):
        time.sleep(0.01)

pplci.cli.commands.run = run
raise SystemExit(pplci.cli.console())
"""
    done = subprocess.run(
        [sys.executable, "-c", code, "models"], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    assert done.returncode == 130


@pytest.mark.parametrize(
    "suffix, read",
    [("tsv", lambda path: pd.read_csv(path, sep="\t")), ("xlsx", lambda path: pd.read_excel(path, engine="openpyxl"))],
)
def test_a_table_is_written_in_the_format_of_its_suffix(run, suffix, read):
    pd.read_csv("rows.csv").rename(columns={"X3": "=1+1"}).to_csv("rows.csv", index=False)
    run(f"effects rows.csv --exclude do --out sets.{suffix}")
    assert {name.lstrip("'") for name in read(f"sets.{suffix}")["cause"]} == {"X1", "X2", "=1+1"}
    run(f"simulate M2.1 -n 7 --out drawn.{suffix}")
    assert read(f"drawn.{suffix}").shape == (7, 2)


@pytest.mark.parametrize(
    "command",
    [
        f"effect {QUESTION_ARGUMENTS} --out a.docx",
        f"effect {QUESTION_ARGUMENTS} --json --out a.xlsx",
        "fit rows.csv --out a.csv",
    ],
)
def test_a_suffix_that_cannot_be_written_is_refused(run, command, tmp_path):
    assert "cannot write" in run(command, status=2) and not list(tmp_path.glob("a.*"))


@pytest.mark.parametrize(
    "command", [f"compare {QUESTION_ARGUMENTS} --report page.pdf", f"posterior {QUESTION_ARGUMENTS} --netcdf draws.csv"]
)
def test_no_output_is_named_as_another_format(run, command):
    assert "End the name with" in run(command, status=2) and os.listdir() == ["rows.csv"]


def test_netcdf_without_h5py_is_refused_before_sampling(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert "needs h5py" in run(f"posterior {QUESTION_ARGUMENTS} --netcdf draws.nc", status=2) and os.listdir() == [
        "rows.csv"
    ]


def test_nuts_is_not_announced_if_it_is_refused(run):
    assert "NUTS" not in run(f"posterior {QUESTION_ARGUMENTS} --confounding any --graph X1->X2->X3", status=2)


def test_names_may_come_one_on_each_line(run):
    assert run(f"effect {QUESTION_ARGUMENTS} --variables", "X1\nX2\nX3") == run(f"effect {QUESTION_ARGUMENTS}")
