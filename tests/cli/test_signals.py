"""SIGINT, SIGTERM and SIGHUP stop a command, and leave no temporary file or partial output."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

TRIAL = ROOT / "examples" / "trial.csv"
SIGNAL_NAMES = ["SIGINT", "SIGTERM", "SIGHUP"]
BLOCK_DURING_WRITE = """
import select, shutil, sys, pplci.cli

def block(source, destination):
    print("written", flush=True)
    # Python misses a signal that arrives just before a blocking read, so poll.
    while not select.select([sys.stdin], [], [], 0.01)[0]:
        pass

shutil.copymode = block
raise SystemExit(pplci.cli.console())
"""


def start_process(arguments, directory, number, disposition=signal.SIG_DFL):
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=directory,
        env=os.environ | {"TMPDIR": str(directory)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, disposition),
    )


def start_blocked_write(directory, number, disposition=signal.SIG_DFL):
    """Returns once the temporary output is complete, and before it replaces `rows.csv`."""
    (directory / "rows.csv").write_text("previous")
    arguments = ["-c", BLOCK_DURING_WRITE, "simulate", "M2.1", "--out", "rows.csv"]
    process = start_process(arguments, directory, number, disposition)
    assert process.stdout.readline() == b"written\n"
    assert len(list(directory.iterdir())) == 2
    return process


@pytest.mark.parametrize("name", SIGNAL_NAMES)
def test_signal_removes_partial_output(name, tmp_path):
    number = signal.Signals[name]
    with start_blocked_write(tmp_path, number) as process:
        process.send_signal(number)
        assert process.wait(60) == 128 + number
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"rows.csv": "previous"}


@pytest.mark.parametrize("name", SIGNAL_NAMES)
def test_signal_removes_copy_of_piped_data(name, tmp_path):
    number = signal.Signals[name]
    header, observations = TRIAL.read_bytes().split(b"\n", 1)
    with start_process(["-m", "pplci", "effects", "-", "--intervention", "do"], tmp_path, number) as process:
        # This exceeds the pipe's buffer, so the write returns only once the command is copying its input.
        process.stdin.write(header + b"\n" + observations * 200)
        process.stdin.flush()
        process.send_signal(number)
        process.stdin.close()
        assert process.wait(60) == 128 + number
    assert not list(tmp_path.iterdir())


def test_sighup_stays_ignored_under_nohup(tmp_path):
    with start_blocked_write(tmp_path, signal.SIGHUP, signal.SIG_IGN) as process:
        process.send_signal(signal.SIGHUP)
        process.communicate(b"\n", timeout=60)
    assert process.returncode == 0
    assert (tmp_path / "rows.csv").read_text().startswith("X1,X2")
