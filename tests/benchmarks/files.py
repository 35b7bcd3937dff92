"""Large files, beside the time that reading them takes, and the command line, beside its imports."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import pplci
from tests.benchmarks.timing import intervened, is_selected, observed, seconds, show

TRIAL = Path(__file__).parent.parent.parent / "examples" / "trial.csv"
QUESTION_ARGUMENTS = f"{TRIAL} --cause dose --outcome response --intervention do"
PEAK = "import atexit; atexit.register(lambda: print(*[s for s in open('/proc/self/status') if 'VmHWM' in s], end=''))"


def command(words, **environment):
    run = [sys.executable, *words.split()] if isinstance(words, str) else [sys.executable, *words]
    return lambda: subprocess.run(run, check=True, capture_output=True, text=True, env=os.environ | environment).stdout


def once(job):
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def large_file(path, marks):
    def job():
        return pplci.effect(pplci.read(path, intervention=marks), "X1", "X2")

    ask = f"effect {path} --cause X1 --outcome X2" + " --intervention do" * bool(marks)
    reader = f"import pandas; pandas.read_{path.suffix[1:]}({str(path)!r})"
    peak = command(["-c", f"{PEAK}; from pplci.cli import main; main({ask.split()})"])().split()[-2]
    show(f"{path.name}: pandas reads it, warm", seconds(lambda: getattr(pd, f"read_{path.suffix[1:]}")(path)))
    show(f"{path.name}: pplci reads and answers, warm", seconds(job))
    show(f"{path.name}: pandas reads it, new process", seconds(command(["-c", reader]), 5))
    show(f"{path.name}: pplci effect, peak {int(peak) / 1000:.0f} MB", seconds(command(f"-m pplci {ask}"), 5))


def large_files(directory):
    for rows, suffix in ((10**6, "parquet"), (10**7, "parquet"), (10**6, "csv")):
        for marks in (None, "do"):
            path = directory / f"{rows:.0e}-{'intervened' if marks else 'observational'}.{suffix}"
            if is_selected(f"large {path.name}"):
                frame = (
                    intervened(12, rows * 2 // 5, rows // 20, 0.3).sample(frac=1) if marks else observed(12, rows, 0.3)
                )
                getattr(frame, f"to_{suffix}")(path, index=False)
                del frame
                large_file(path, marks)
                path.unlink()


def commands(directory):
    show(
        "imports: pandas, numba, scipy.special, networkx",
        seconds(command(["-c", "import pandas, numba, scipy.special, networkx"]), 5),
    )
    report = f"--report {directory / 'report.html'}"
    for label, words in {
        "effect": f"effect {QUESTION_ARGUMENTS}",
        "effect --report": f"effect {QUESTION_ARGUMENTS} {report}",
    }.items():
        with tempfile.TemporaryDirectory() as cache:
            show(f"pplci {label}, first run", once(command(f"-m pplci {words}", NUMBA_CACHE_DIR=cache)), 20)
    jobs = {
        "--help": "--help",
        "effect": f"effect {QUESTION_ARGUMENTS}",
        "effect --method split": f"effect {QUESTION_ARGUMENTS} --method split",
        "effect --method split --noise laplace": f"effect {QUESTION_ARGUMENTS} --method split --noise laplace",
        "effect --model": f"effect {QUESTION_ARGUMENTS} --model {TRIAL.with_suffix('.toml')}",
        "effect --report": f"effect {QUESTION_ARGUMENTS} {report}",
        "effects": f"effects {TRIAL} --intervention do",
        "check": f"check {TRIAL} --intervention do",
        "fit": f"fit {TRIAL} --intervention do",
        "simulate": "simulate M3.1",
        "compare": f"compare {QUESTION_ARGUMENTS}",
        "posterior": f"posterior {QUESTION_ARGUMENTS}",
        "posterior --model (NUTS)": f"posterior {QUESTION_ARGUMENTS} --model {TRIAL.with_suffix('.toml')}",
        "plan, d=5": "plan --model five-node --cause X1 --outcome X2 --budget 1000",
    }
    for label, words in jobs.items():
        show(f"pplci {label}", seconds(command(f"-m pplci {words}"), 4 if label == "effect" else 1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        large_files(Path(temporary_directory))
        if is_selected("commands"):
            commands(Path(temporary_directory))
