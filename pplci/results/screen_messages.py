"""The sentences and tables with which a screen's results describe themselves."""

from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from pplci.errors import format_names
from pplci.estimators.screens.arms import Arms
from pplci.estimators.screens.counts.fits import CountFits
from pplci.estimators.screens.fits import ScreenFits
from pplci.estimators.screens.linear import LinearFits
from pplci.estimators.screens.replicates import split_by_cluster
from pplci.report.blocks import Paragraph, Table
from pplci.results.messages import truncate_list
from pplci.value_set import format_interval

FOLD_CHANGE_COLUMNS = ("log2_fold_change", "log2_fold_change_low", "log2_fold_change_high")
_MIN_REPORTED_SCORE = 3.5
"""A note names the targets whose common factor is this many standard errors from 1. All factors are divided out."""
_SHARED_CONTROLS_NOTE = (
    "One fit of the controls served all targets, so the sets differ a little from those that each pair gets alone."
)
_RATIO_EXPLANATION = (
    "The effect is the outcome's shift over the target's own: its change when the target is raised by 1. It misleads "
    "for a knock-out, which can disable a gene and leave its transcript."
)


def list_fit_notes(fits: ScreenFits, arms: Arms) -> list[str]:
    """`arms` has the rows that were given, some of which `fits` may not have used."""
    notes, declared, clusters = [], arms.data.context.library_size, arms.data.clusters
    if arms.is_within_clusters and not split_by_cluster(arms.include_all_targets().treated_rows, clusters)[0]:
        notes.append(
            f"No target has two rows in each of two clusters of {arms.data.cluster_name!r}, so the variance between "
            "them is unknown, and no effect is ruled out. If the rows of a cluster share only a batch effect, list it "
            "in covariates instead."
        )
    if not isinstance(fits, CountFits):
        return [*notes, _SHARED_CONTROLS_NOTE] if isinstance(fits, LinearFits) and fits.shares_controls else notes
    total = f"{declared.name!r}" if declared else f"each row's sum over {fits.model.library.is_count.sum():,} genes"
    notes.append(f"The values are raw counts, and were normalised by {total}.")
    if names := _list_changed_totals(fits):
        notes.append(
            f"These targets moved the total itself: {names}. Fold changes are corrected for that: they are relative to "
            "the majority of the genes. If most genes respond, give a total that includes others as library_size "
            "(--library-size)."
        )
    if (unused_counts := arms.treated_counts - fits.arms.treated_counts).any():
        notes.append(
            f"{unused_counts.sum():,} treated rows were not used, as no control has their batch or covariates. They "
            f"belong to {format_names(list(compress(arms.causes, unused_counts)), max_count=6)}."
        )
    return notes


def _list_changed_totals(fits: CountFits) -> str:
    """The targets that clearly changed the row sum, each with its change, largest first."""
    factors, magnitudes = fits.common_factors, np.abs(np.log(fits.common_factors))
    indices = np.flatnonzero(magnitudes > _MIN_REPORTED_SCORE * np.sqrt(fits.common_factor_variances))
    order = indices[np.argsort(-magnitudes[indices], kind="stable")]
    changes = [f"{fits.arms.causes[index]} ({1 / factors[index] - 1:+.0%})" for index in order]
    return ", ".join(truncate_list(changes, 6))


def list_estimator_assumptions(fits: ScreenFits) -> list[str]:
    """The assumptions that a screen's estimator adds to those of the experiment."""
    arms, clauses = fits.arms, []
    if isinstance(fits, CountFits):
        covariates = ", times a log-quadratic function of the covariates" if arms.covariates.column_count else ""
        clauses.append(f"a gene's mean count is proportional to the library size{covariates}")
        if fits.model.library.is_row_sum:
            clauses.append("each target leaves most genes unchanged")
    elif arms.covariates.column_count:
        clauses.append(
            "a quadratic spline in each covariate, and the square of the combination in which the arms differ, remove "
            "the covariates' bias (a screen's fixed-spline regression, which selects no terms, and weights by overlap "
            "where the effect varies)"
        )
    if arms.has_many_targets:
        clauses.append("a cell's guides were drawn independently of each other")
    if arms.data.cluster_name and (arms.is_within_clusters or isinstance(fits, CountFits)):
        comparison = "within" if arms.is_within_clusters else "across"
        clauses.append(
            f"all targets vary alike from one {arms.data.cluster_name} to another (rows are compared {comparison} "
            "them, with a pooled variance between them)"
        )
    return clauses


def explain_measures(table: pd.DataFrame) -> Paragraph:
    """For a table with the columns of `ScreenEffects.to_frame`."""
    lead = "A shift is the treated rows' mean less the controls'."
    if FOLD_CHANGE_COLUMNS[0] in table:
        lead = "A log2 fold change of -1 means that the perturbation halves the gene."
    text = f"{lead} {_RATIO_EXPLANATION}"
    if "guide_agreement_pvalue" in table:
        text += " Guides differ where the test of their agreement gives p < 0.01."
    return Paragraph(text)


def get_change_columns(table: pd.DataFrame, prefix: str = "") -> tuple[str, list[str]]:
    """The heading and the three columns of the perturbation's effect: a log2 fold change if `table` has one."""
    if prefix + FOLD_CHANGE_COLUMNS[0] in table:
        return "log2 fold change", [prefix + name for name in FOLD_CHANGE_COLUMNS]
    bounds = ["shift_low", "shift_high"] if f"{prefix}shift_low" in table else ["low", "high"]
    return "shift", [prefix + name for name in ("shift", *bounds)]


def format_changes(table: pd.DataFrame, prefix: str = "") -> list[str]:
    """Each row's estimate and interval, from `get_change_columns`."""
    heading, columns = get_change_columns(table, prefix)
    precision = ".3g" if heading == "shift" else ".2f"
    return [
        "" if np.isnan(value) else f"{value:{precision}} {format_interval(low, high)}".replace("inf", "∞")
        for value, low, high in table[columns].to_numpy(float).tolist()
    ]


def tabulate_pairs(table: pd.DataFrame, searchable: bool = False) -> Table:
    """`table` has the columns of `ScreenEffects.to_frame` or of `discoveries`."""
    columns: dict[str, Any] = {"cause": table["cause"], "outcome": table["outcome"]}
    columns[get_change_columns(table)[0]] = format_changes(table)
    columns["p-value"], columns["q-value"] = (_format_pvalues(table[name]) for name in ("pvalue", "qvalue"))
    if "guide_agreement_pvalue" in table:
        columns["guides"] = [
            ""
            if pd.isna(count)
            else f"{count:.0f}" + ("" if pd.isna(pvalue) else " differ" if pvalue < 0.01 else " agree")
            for count, pvalue in zip(table["guide_count"], table["guide_agreement_pvalue"], strict=True)
        ]
    columns["effect"] = table["set"].where(table["measure"] != "shift", "not measured")
    return _build_table(columns, searchable)


def tabulate_guides(table: pd.DataFrame, searchable: bool = False) -> Table:
    """`table` has the columns of `ScreenEffects.guide_effects`."""
    columns: dict[str, Any] = {name: table[name] for name in ("cause", "outcome", "guide")}
    columns["rows"] = [f"{count:,}" for count in table["treated_rows"]]
    columns[get_change_columns(table)[0]] = format_changes(table)
    columns["p-value"] = _format_pvalues(table["pvalue"])
    columns["knock-down"] = format_changes(table, "target_")
    return _build_table(columns, searchable)


def tabulate_knockdowns(table: pd.DataFrame) -> Table:
    """`table` has the columns of `ScreenEffects.target_shifts` or of `guide_shifts`."""
    columns: dict[str, Any] = {"target": table["cause"], **({"guide": table["guide"]} if "guide" in table else {})}
    columns["rows"] = [f"{count:,}" for count in table["treated_rows"]]
    columns[f"its own {get_change_columns(table)[0]}"] = format_changes(table)
    if "discoveries" in table:
        columns["discoveries"] = [f"{count:,}" for count in table["discoveries"]]
    return _build_table(columns, searchable=True)


def _format_pvalues(pvalues: pd.Series) -> list[str]:
    return ["" if pd.isna(pvalue) else f"{pvalue:.2g}" for pvalue in pvalues]


def _build_table(columns: dict[str, Any], searchable: bool) -> Table:
    return Table(list(zip(*columns.values(), strict=True)), tuple(columns), searchable)


def format_sample_sizes(arms: Arms) -> str:
    smallest, median, largest = np.quantile(arms.treated_counts, [0, 0.5, 1])
    sizes = f"{largest:,.0f}" if smallest == largest else f"{smallest:,.0f} to {largest:,.0f} (median {median:,.0f})"
    text = f"{sizes} for each of {len(arms.causes):,} targets"
    if arms.has_many_targets:
        return f"{text}; as most have several targets, each target's rows are compared with all the other rows"
    text = f"{len(arms.control_rows):,} controls, and {text}"
    unused_count = arms.data.counts[[len(regime.all_targets) > 1 for regime in arms.data.regimes]].sum()
    return f"{text}; {unused_count:,} with several targets were not used" if unused_count else text
