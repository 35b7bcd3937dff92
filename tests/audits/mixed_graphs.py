"""Mixed families, unknown graph. Run `python -m tests.audits.mixed_graphs posterior|enumeration|coverage [COUNT]`."""

import sys

import numpy as np

import pplci
from tests.support.mixed_oracle import enumerate_edge_probabilities, enumerate_split_set
from tests.support.mixed_systems import FAMILIES, MixedSystem, simulate_study


def draw_study(seed, variable_count, row_count, families):
    """Every other study has an arm of hard interventions on one variable."""
    rng = np.random.default_rng([seed, variable_count, row_count])
    system = MixedSystem(rng.choice(families, variable_count, replace=False).tolist(), rng, 0.6)
    hard = [str(rng.choice(system.names))] * (seed % 2)
    return rng, system, *simulate_study(system, rng, row_count, hard, arm_row_count=row_count // 4)


def draw_pair(system, rng):
    """The cause precedes the outcome in the true order. A categorical variable is never the outcome."""
    pairs = [(a, b) for a in system.names for b in system.names if a < b and system.families[b] != "categorical"]
    return pairs[rng.integers(len(pairs))]


def get_contrast(system, cause):
    return (0.5, 1.5) if system.families[cause] == "gamma" else (0, 1)


def audit_posterior(count):
    for variable_count, row_count in ((3, 100), (3, 400), (4, 100), (4, 400)):
        errors, pareto_ks = [], []
        for seed in range(count):
            rng, system, frame, targets, data = draw_study(seed, variable_count, row_count, FAMILIES[:6])
            result = pplci.posterior(data, *draw_pair(system, rng), system.build_model(), contrast=(0, 1))
            expected = enumerate_edge_probabilities(system, frame, targets, 20_000)
            errors.append(np.abs(result.edge_probabilities.to_numpy() - expected).max())
            pareto_ks.append(result.pareto_k)
        print(
            f"{variable_count} variables, {row_count} rows: error {max(errors):.4f}, k {max(pareto_ks):.2f}", flush=True
        )


def audit_enumeration(count):
    for variable_count in (3, 4):
        errors = []
        for seed in range(count):
            rng, system, frame, targets, data = draw_study(seed, variable_count, 600, FAMILIES[:6])
            pair, evaluation = draw_pair(system, rng), rng.random(len(frame)) < 0.5
            result = pplci.effect(
                data, *pair, system.build_model(), method="split", contrast=(0, 1), evaluation=evaluation
            )
            has_zero, intervals = enumerate_split_set(system, frame, targets, evaluation, *pair)
            assert has_zero == result.structural_zero
            hull = np.array([np.min(result.intervals), np.max(result.intervals)])
            errors += [*(hull - [np.min(intervals), np.max(intervals)]) * [-1, 1] / np.ptp(intervals)]
        print(f"{variable_count} variables: endpoints lie {min(errors):.2%} to {max(errors):.2%} of the width outside")


def audit_coverage(count):
    """The last column is `lrt`, for an analyst who knows the true order."""
    print("variables rows | split: coverage, width, unbounded | default: the same | known order: the same")
    for variable_count, row_count in ((3, 200), (4, 1000), (5, 500)):
        records = []
        for seed in range(count):
            rng = np.random.default_rng([seed, variable_count, row_count])
            system = MixedSystem(rng.choice(FAMILIES, variable_count, replace=False).tolist(), rng, 0.6)
            target = [str(rng.choice(system.names))]
            *_, data = simulate_study(
                system, rng, row_count, target * (seed % 3 == 1), target * (seed % 3 == 2), row_count // 2
            )
            pair = draw_pair(system, rng)
            contrast = get_contrast(system, pair[0])
            truth = system.compute_effect(*pair, contrast, 100_000)
            known = system.build_model(tiers=[[name] for name in system.names])
            row = []
            for model, method in ((system.build_model(), "split"), (system.build_model(), "auto"), (known, "lrt")):
                result = pplci.effect(data, *pair, model, method=method, contrast=contrast, random_seed=seed)
                row.append((truth in result, np.ptp(result.hull)))
            records.append(row)
        is_covered, widths = np.transpose(records, (2, 1, 0))
        cells = zip(is_covered.mean(axis=1), np.median(widths, axis=1), np.isinf(widths).mean(axis=1), strict=True)
        print(variable_count, row_count, *(f"| {a:.3f} {b:.2f} {c:.2f}" for a, b, c in cells), flush=True)


if __name__ == "__main__":
    audits = {
        "posterior": (audit_posterior, 3),
        "enumeration": (audit_enumeration, 4),
        "coverage": (audit_coverage, 60),
    }
    audit, default_count = audits[sys.argv[1]]
    audit(int(sys.argv[2]) if sys.argv[2:] else default_count)
