"""The default beside DoubleML on the audit's random systems, and beside least squares on linear ones.

Run `python -m tests.benchmarks.doubleml_comparison [FACTOR=STRATUM ...]`. DoubleML is not a dependency. It runs in the
interpreter that DOUBLEML_PYTHON names, or else in this one. Both sides use one thread, and take turns.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
from threadpoolctl import threadpool_limits

from tests.audits.estimator import format_coverage, format_table, measure_scenario, split_strata
from tests.audits.random_designs import select_designs
from tests.audits.random_systems import generate_study

SUPPORTED_STRATA = ["cause=binary,slope", "estimand=ate,att", "scale=difference", "clustered=no"]
LINEAR_STRATA = [*SUPPORTED_STRATA, "rows=500-1999"]
LINEAR_DESIGN = {"row_count": 1000, "outcome": "continuous", "nonlinearity": "none", "modified": False}


def start_doubleml():
    command = [os.environ.get("DOUBLEML_PYTHON", sys.executable), Path(__file__).with_name("doubleml_side.py")]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def request_interval(process, design, study):
    """Send `study` to `process`, with its categorical covariate as indicator columns, and return the response."""
    covariates = pd.get_dummies(study.frame[study.dataset_options["covariates"]], dtype=float)
    arrays = {"covariates": covariates, "x": study.frame.x, "y": study.frame.y}
    request = {name: values.to_numpy().tolist() for name, values in arrays.items()}
    print(json.dumps(request | {"estimand": design.estimand, "seed": design.seed}), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def compare_with_doubleml(designs):
    records = []
    with start_doubleml() as process:
        for design in designs:
            study = generate_study(design)
            record, response = measure_scenario(study), request_interval(process, design, study)
            if "error" in response:
                print(f"Seed {design.seed} is excluded, because DoubleML raised: {response['error']}\n")
                continue
            low, high = response["interval"]
            record |= {
                "doubleml_version": response["version"],
                "doubleml_covered": low <= study.true_effect <= high,
                "width_ratio": record["width"] / (high - low),
                "doubleml_cpu_seconds": response["cpu_seconds"],
            }
            records.append(design.get_strata() | record)
    return pd.DataFrame(records)


def summarize_comparison(label, records):
    return {
        "Stratum": label,
        "Studies": len(records),
        "Coverage": format_coverage(records.covered),
        "DoubleML's coverage": format_coverage(records.doubleml_covered),
        "Width / DoubleML's": f"{records.width_ratio.median():.2f}",
        "CPU seconds": f"{records.cpu_seconds.mean():.3f}",
        "DoubleML's CPU seconds": f"{records.doubleml_cpu_seconds.mean():.3f}",
        "Speedup": f"{(records.doubleml_cpu_seconds / records.cpu_seconds).median():.1f}",
        "Errors": records.error.count(),
    }


def compare_with_least_squares(designs):
    designs = [design._replace(**LINEAR_DESIGN) for design in designs]
    return pd.DataFrame([design.get_strata() | measure_scenario(generate_study(design)) for design in designs])


def summarize_linear_systems(label, records):
    return {
        "Stratum": label,
        "Studies": len(records),
        "Coverage": format_coverage(records.covered),
        "Width / least squares": f"{records.relative_width.median():.3f}",
        "Errors": records.error.count(),
    }


def print_strata(summarize, records, factors):
    strata = {"All": records} | split_strata(records, factors)
    print(format_table([summarize(label, group) for label, group in strata.items()]), end="\n\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", help="stratum filters for the comparison with DoubleML")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100, help="systems beside DoubleML; 0 skips them")
    parser.add_argument("--linear-count", type=int, default=200, help="linear systems; 0 skips them")
    options = parser.parse_args()
    if options.count:
        designs = select_designs(options.first_seed, options.count, SUPPORTED_STRATA + options.filters)
        measure_scenario(generate_study(designs[0]))  # Lazy imports are not timed.
        records = compare_with_doubleml(designs)
        print(f"DoubleML {records.doubleml_version[0]}. Width ratios and speedups are medians, and times are means.\n")
        print_strata(summarize_comparison, records, ["cause", "rows", "covariates", "overlap"])
    if options.linear_count:
        records = compare_with_least_squares(select_designs(options.first_seed, options.linear_count, LINEAR_STRATA))
        print("Linear systems of 1,000 rows, with a constant effect and normal errors. Width ratios are medians.\n")
        print_strata(summarize_linear_systems, records, ["cause", "covariates", "levels", "overlap"])


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
