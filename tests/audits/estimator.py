"""Coverage and width of the default estimator through the public API, as Markdown tables.

python -m tests.audits.estimator random [FACTOR=STRATUM[,STRATUM] ...]
python -m tests.audits.estimator routes [ROUTE ...]
python -m tests.audits.estimator named [NAME ...]
python -m tests.audits.estimator ihdp DIRECTORY
"""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.stats import norm

import pplci
from tests.audits.random_designs import draw_design, select_designs
from tests.audits.random_routes import ROUTES
from tests.audits.random_systems import generate_study
from tests.audits.scenarios import SCENARIOS, build_cohort

WIDTH_IN_STANDARD_ERRORS = 2 * norm.ppf(0.975)
DEFAULT_COUNTS = {"random": 1000, "routes": 100, "named": 200, "ihdp": 200}
IHDP_SURFACE_COUNT = 10


def measure_scenario(scenario):
    """Run the default on `scenario`. An exception is recorded, and counts as a miss. A ratio's width is in logs."""
    started = time.process_time()
    try:
        with warnings.catch_warnings(action="ignore", category=pplci.PplciWarning):
            data, model = (
                pplci.Dataset(scenario.frame, **scenario.dataset_options),
                pplci.Model(**scenario.model_options),
            )
            result = pplci.effect(data, "x", "y", model, **scenario.effect_options)
        covered, hull, error = scenario.true_effect in result, result.hull or (np.nan, np.nan), None
    except Exception as exception:
        covered, hull, error = False, (np.nan, np.nan), f"{type(exception).__name__}: {exception}"
    cpu_seconds = time.process_time() - started
    with np.errstate(divide="ignore"):
        low, high = (
            hull if scenario.effect_options.get("scale", "difference") == "difference" else np.log(np.maximum(hull, 0))
        )
    return {
        "truth": scenario.true_effect,
        "low": hull[0],
        "high": hull[1],
        "covered": covered,
        "width": high - low,
        "relative_width": (high - low) / (WIDTH_IN_STANDARD_ERRORS * scenario.least_squares_error),
        "cpu_seconds": cpu_seconds,
        "error": error,
    }


def generate_random_study(seed):
    return generate_study(draw_design(seed))


def generate_named_study(name, seed):
    return SCENARIOS[name](np.random.default_rng(seed))


def generate_ihdp_study(directory, surface, seed):
    """IHDP's covariates and treatment, with the response `surface` (1 to 10) and new standard normal errors."""
    covariates = pd.read_csv(directory / "covariates.csv")
    x = covariates.pop("treatment").to_numpy()
    untreated, treated = pd.read_csv(directory / "outcomes.csv")[[f"mu0_{surface}", f"mu1_{surface}"]].to_numpy().T
    y = np.where(x, treated, untreated) + np.random.default_rng(seed).normal(size=len(x))
    return build_cohort(covariates.to_numpy(), x, y, (treated - untreated).mean())


def list_tasks(mode, selection, first_seed, count):
    """Return a (strata, generator, seed) tuple for each study."""
    seeds = range(first_seed, first_seed + count)
    match mode:
        case "random":
            designs = select_designs(first_seed, count, selection)
            return [(design.get_strata(), generate_random_study, design.seed) for design in designs]
        case "routes":
            return [({"route": name}, ROUTES[name], seed) for name in selection or ROUTES for seed in seeds]
        case "named":
            names = selection or SCENARIOS
            return [({"scenario": name}, partial(generate_named_study, name), seed) for name in names for seed in seeds]
        case _:
            surfaces = {seed: 1 + seed % IHDP_SURFACE_COUNT for seed in seeds}
            return [
                ({"surface": surface}, partial(generate_ihdp_study, Path(selection[0]), surface), seed)
                for seed, surface in surfaces.items()
            ]


def run_task(strata, generate, seed):
    return {"seed": seed} | strata | measure_scenario(generate(seed))


def format_coverage(covered):
    """The mean of `covered`, with its binomial standard error."""
    coverage = covered.mean()
    return f"{coverage:.3f} ± {np.sqrt(coverage * (1 - coverage) / len(covered)):.3f}"


def format_table(rows):
    """Return `rows`, which are dictionaries with the same keys, as a Markdown table."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def split_strata(records, factors):
    """Return the `records` of each stratum by its label, in order of appearance or, for ranges, of their lower ends."""
    strata = {}
    for factor in factors:
        groups = list(records.groupby(factor, sort=False))
        groups.sort(key=lambda group: int(low) if (low := str(group[0]).split("-")[0]).isdecimal() else 0)
        strata |= {f"{factor}={value}": group for value, group in groups}
    return strata


def summarize_stratum(label, records, is_relative):
    width_heading, column = ("Width / least squares", "relative_width") if is_relative else ("Width", "width")
    return {
        "Stratum": label,
        "Studies": len(records),
        "Coverage": format_coverage(records.covered),
        width_heading: f"{records[column].median():.2f}",
        "Unbounded": f"{np.isinf(records.width).mean():.1%}",
        "Errors": records.error.count(),
        "CPU seconds": f"{records.cpu_seconds.median():.3f}",
    }


def print_report(records, factors):
    strata, is_relative = split_strata(records, factors), records.relative_width.notna().sum() > len(records) / 2
    print(format_table([summarize_stratum(*item, is_relative) for item in ({"All": records} | strata).items()]))
    label, worst = min(strata.items(), key=lambda item: item[1].covered.mean())
    print(f"\nWidths and times are medians. The total CPU time was {records.cpu_seconds.sum():.0f} s.")
    print(f"The worst cell is {label}: {format_coverage(worst.covered)} in {len(worst)} studies.")
    for error, group in records.groupby("error"):
        print(f"\n- {len(group)} studies, with seeds {group.seed.head(5).tolist()}, raised {error}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=DEFAULT_COUNTS)
    parser.add_argument("selection", nargs="*", help="stratum filters, route names, scenario names or IHDP's directory")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--count", type=int, help=f"studies, per route or scenario in those modes: {DEFAULT_COUNTS}")
    parser.add_argument("--jobs", type=int, default=-1, help="worker processes; by default one per core")
    parser.add_argument("--output", type=Path, help="a CSV file that receives one row per study")
    options = parser.parse_args()
    choices = {"routes": ROUTES, "named": SCENARIOS}.get(options.mode)
    if choices and not set(options.selection) <= set(choices):
        parser.error(f"selection must be among {list(choices)}, not {options.selection}")
    if options.mode == "ihdp" and len(options.selection) != 1:
        parser.error("ihdp takes one directory, with covariates.csv and outcomes.csv")
    tasks = list_tasks(
        options.mode, options.selection, options.first_seed, options.count or DEFAULT_COUNTS[options.mode]
    )
    records = pd.DataFrame(Parallel(options.jobs)(delayed(run_task)(*task) for task in tasks))
    if options.output:
        records.to_csv(options.output, index=False)
    print_report(records, list(tasks[0][0]))


if __name__ == "__main__":
    main()
