"""A screen of 1,000 targets by 1,000 genes in 200,000 rows, beside statsmodels and, if installed, scanpy.

Run `python -m tests.benchmarks.screen [word ...]`. SCANPY_PYTHON may name another Python that has scanpy.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm

import pplci
from tests.benchmarks.timing import is_selected, show
from tests.support.screens import OPTIONS, simulate_count_screen

SIZES = {"genes": 1000, "targets": 1000, "each": 180, "controls": 20_000}
COVARIATES = [f"c{number}" for number in range(20)]
SAMPLED_PAIRS = 30
SCANPY = """
import sys, warnings, scanpy
warnings.simplefilter("ignore")
cells = scanpy.read_h5ad(sys.argv[1])
scanpy.tl.rank_genes_groups(cells, "guide", reference="non-targeting", method="t-test")
"""


def once(label, job, target=None):
    started, cpu = time.perf_counter(), time.process_time()
    result = job()
    elapsed = time.perf_counter() - started
    show(f"{label} (CPU {time.process_time() - cpu:.1f} s)", elapsed, target)
    return elapsed, result


def discoveries(frame, **roles):
    screen = pplci.Dataset(frame, **OPTIONS, **roles)
    results = pplci.effects(screen, causes=screen.targets)
    return results, results.discoveries(fdr=0.05)


def compare_with_regressions(screen, elapsed):
    """One negative binomial regression for each pair, at a known dispersion, timed on a sample of pairs."""
    rng, cells = np.random.default_rng(0), screen.cells
    offset = np.log(screen.counts.sum(axis=1))
    covariates = np.column_stack((pd.get_dummies(cells["plate"]), cells["mito"])).astype(float)
    duration, family = 0.0, sm.families.NegativeBinomial(alpha=0.5)
    for target, gene in rng.integers(SIZES["genes"], size=(SAMPLED_PAIRS, 2)):
        # The loop is spared finding each target's rows.
        is_treated = (cells["guide"] == screen.genes[target]).to_numpy()
        rows = is_treated | (cells["guide"] == "non-targeting").to_numpy()
        counts, design = screen.counts[rows, gene], np.column_stack((covariates[rows], is_treated[rows]))
        started = time.process_time()
        sm.GLM(counts, design, family, offset=offset[rows]).fit()
        duration += time.process_time() - started
    loop = duration / SAMPLED_PAIRS * SIZES["genes"] * SIZES["targets"]
    print(f"  a loop of regressions would take {loop:.0f} CPU s: {loop / elapsed:.0f}x (target 100x)")


def process(label, words, target=None):
    """Returns the CPU time. A small parent reads the peak, as a child starts with its parent's memory."""
    peak = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); u = resource.getrusage(-1)"
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", f"{peak}; print(u.ru_maxrss, u.ru_utime + u.ru_stime)", *words],
        capture_output=True,
        text=True,
        # Idle threads that spin would count as CPU time.
        env=os.environ | {"NUMBA_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    )
    elapsed = time.perf_counter() - started
    if done.returncode:
        print(f"{label} failed: {done.stderr.strip().splitlines()[:8]}")
        return None
    kilobytes, cpu = map(float, done.stdout.split()[-2:])
    show(f"{label} (CPU {cpu:.1f} s, peak {kilobytes / 1e6:.2f} GB)", elapsed, target)
    return cpu


def from_a_file(screen):
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory, "screen.h5ad"))
        print(f"  {np.count_nonzero(screen.counts) / screen.counts.size:.0%} of the counts are not 0")
        words = ["--intervention", "guide", "--target", "non-targeting=", "--covariates", "plate,mito", "--discoveries"]
        command = [
            sys.executable,
            "-m",
            "pplci",
            "effects",
            path,
            *words,
            "--out",
            str(Path(directory, "found.parquet")),
        ]
        scanpy = [os.environ.get("SCANPY_PYTHON", sys.executable), "-c", SCANPY, path]
        # A small file fills the caches of both.
        add_annotations(simulate_count_screen(np.random.default_rng(0), 60, 2, 30, 30)).build_anndata().write_h5ad(path)
        for each in (command, scanpy):
            subprocess.run(each, capture_output=True, check=False)
        screen.build_anndata().write_h5ad(path)
        own = process("h5ad, with covariates, as a command", command, 20)
        process("the same, with four guides a target", [*command, "--guide", "sgrna"])
        other = process("h5ad, scanpy's t-test", scanpy)
        if own and other:
            print(f"  {other / own:.2f}x as fast as scanpy in CPU time (target 1x)")
        if own:
            compare_with_regressions(screen, own)


def add_annotations(screen):
    """A numeric covariate, and four guides for each label."""
    rng, cells = np.random.default_rng(1), screen.cells
    guides = cells["guide"] + "_g" + rng.integers(4, size=len(cells)).astype(str)
    return screen._replace(cells=cells.assign(mito=rng.beta(4, 60, len(cells)), sgrna=guides.astype("category")))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    screen = add_annotations(simulate_count_screen(rng, **SIZES, moved=0.02, typical=0.2))
    if is_selected("h5ad"):
        from_a_file(screen)
    frame = screen.build_frame()
    # Load the kernels.
    discoveries(frame.iloc[:3000, -60:].assign(guide=["non-targeting", "G1000"] * 1500))
    if is_selected("frame"):
        _, (results, found) = once("frame, with discoveries", lambda: discoveries(frame), 5)
        print(f"  {len(found):,} discoveries among {len(results):,} pairs")
        once("frame, by least squares", lambda: discoveries(frame, library_size=False), 5)
    if is_selected("covariates"):
        rows = frame.assign(**{name: rng.normal(size=len(frame)) for name in COVARIATES[1:]}, c0=screen.cells["depth"])
        once("20 covariates", lambda: discoveries(rows, covariates=COVARIATES), 30)
    if is_selected("clusters"):
        rows = frame.assign(plate=screen.cells["plate"])
        once("8 clusters", lambda: discoveries(rows, cluster="plate"))
        once("8 clusters, by least squares", lambda: discoveries(rows, cluster="plate", library_size=False))
