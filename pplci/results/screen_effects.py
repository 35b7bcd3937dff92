"""The confidence sets of a screen."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pplci.answers.assumptions import describe_independence, list_covariate_assumptions
from pplci.answers.provenance import ASYMPTOTIC
from pplci.arrays import Ints, Mask
from pplci.dataset.dataset import Dataset
from pplci.diagnostics.model_check import ModelCheck
from pplci.errors import NotApplicableError, PplciError
from pplci.estimators.screens.calibration import calibrate_screen
from pplci.estimators.screens.counts.fits import CountFits
from pplci.estimators.screens.fits import ScreenFits
from pplci.estimators.screens.guides import Guides, compare_guides
from pplci.files import FilePath
from pplci.names import clean_name
from pplci.numerics.multiple_testing import compute_qvalues
from pplci.progress import show_progress
from pplci.report import Axes, Canvas
from pplci.report.blocks import Description, Entries, Entry, Heading, Headline, Paragraph
from pplci.report.spreadsheet import to_json_records
from pplci.results import messages, screen_guides, screen_messages, screen_report
from pplci.results.base import write_report
from pplci.results.effects import Effects, align_columns
from pplci.results.pairs import DEFAULT_FDR, Pair, PairSets, Selection, insert_qvalues
from pplci.results.screen_guides import Rejections

_MAX_PRINTED_PAIRS, _MAX_PRINTED_DISCOVERIES, _MAX_REPORTED_DISCOVERIES = 40, 20, 5_000
_MAX_REPORTED_GUIDE_PAIRS = 1_000


class Screen(PairSets):
    """The fitted experiments of a screen, as a source of sets at 1 - `alpha`."""

    data: Dataset
    fits: ScreenFits
    alpha: float
    random_seed: int

    @abstractmethod
    def locate(self, pair: Pair) -> tuple[int, int]:
        """The indices of its cause and its outcome in `fits`."""

    @abstractmethod
    def tabulate_pairs(self, causes: Ints, outcomes: Ints, alpha: float) -> pd.DataFrame:
        """The rows of `to_frame` for these pairs, without q-values. Both arrays are `(pair,)`."""


class ScreenEffects(Effects):
    """What `effects` returns for a screen. A pair becomes a `ConfidenceSet` only when it is looked up.

    `plot` draws a heat map of fold changes or shifts, for the targets and outcomes with the most discoveries.

    Attributes
    ----------
    notes
        How the data were preprocessed, and any caveats.

    Examples
    --------
    >>> options = {"intervention": "guide", "targets": {"non-targeting": []}, "soft": True, "unmeasured_targets": True}
    >>> results = pplci.effects(pplci.read("examples/screen.csv", **options))
    >>> len(results), results["G01", "G11"].pvalue < 0.001
    (458, True)
    """

    def __init__(
        self, _screen: Screen, _others: Effects | None, _notes: tuple[str, ...], _familywise_alpha: float | None
    ) -> None:
        """`_others` are the pairs that take other routes."""
        self.solver = _screen.method
        self.notes = (*_screen.notes, *_notes)
        self._alpha, self._familywise_alpha = _screen.alpha, _familywise_alpha
        self._screen, self._others = _screen.with_notes(*self._list_simultaneous_notes()), _others
        self._sources = (self._screen, *(_others._sources if _others else ()))
        self._rejections_by_fdr: dict[float, Rejections] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A pickle keeps the observations, from which a pair's set is built on lookup."""
        return vars(self)

    @property
    def _data(self) -> Dataset:
        return self._screen.data

    @property
    def guarantee(self) -> str:
        """The weakest of the sets' guarantees."""
        return ASYMPTOTIC

    @property
    def model_check(self) -> ModelCheck:
        """There is none, unless some pairs take other routes: an experiment does not depend on the model."""
        return self._others.model_check if self._others else ModelCheck(None, reason=messages.NO_CHECK_ON_A_SCREEN)

    def target_shifts(self, fdr: float = 0.05) -> pd.DataFrame:
        """The mean difference that each intervention caused in its own target.

        Parameters
        ----------
        fdr
            The rate at which each target's `discoveries` are counted.

        Returns
        -------
        pandas.DataFrame
            A row for each `cause`, with its `treated_rows`, and its `shift` from the controls between `low` and `high`.
            Counts also have a `log2_fold_change` with its bounds. All are NaN for a target that was not measured.

        Examples
        --------
        >>> options = {"targets": {"non-targeting": []}, "soft": True, "unmeasured_targets": True}
        >>> screen = pplci.read("examples/screen.csv", intervention="guide", **options)
        >>> bool(pplci.effects(screen).target_shifts()["high"][0] < 0)
        True
        """
        rejections, fits = self._find_rejections(fdr), self._screen.fits
        counts = np.bincount(rejections.causes[rejections.is_confirmed], minlength=len(fits.arms.causes))
        return screen_guides.tabulate_target_shifts(fits, self._nominal_alpha).assign(discoveries=counts)

    def guide_shifts(self) -> pd.DataFrame:
        """Each guide's knock-down: the change that it caused in its own target.

        Returns
        -------
        pandas.DataFrame
            A row for each `guide`, with the columns of `target_shifts` apart from `discoveries`.

        Examples
        --------
        >>> options = {"targets": {"non-targeting": []}, "unmeasured_targets": True}
        >>> screen = pplci.read("examples/screen.csv", intervention="guide", **options)
        >>> bool(pplci.effects(screen).guide_shifts()["log2_fold_change_high"][0] < 0)
        True
        """
        return screen_guides.tabulate_guide_shifts(self._screen.fits, self._guides, self._nominal_alpha)

    def guide_effects(self, cause: object = None, outcome: object = None, fdr: float = 0.05) -> pd.DataFrame:
        """Each guide's own estimate, for one pair or for all that `discoveries(fdr, guide_filter=False)` lists.

        Parameters
        ----------
        cause, outcome
            The names of one pair.
        fdr
            The false discovery rate that selects the pairs, if none is named.

        Returns
        -------
        pandas.DataFrame
            A row for each `guide` of each pair, with its `treated_rows`, `shift`, any `log2_fold_change`, and `pvalue`.
            The columns that start with `target_` hold its knock-down, and `guide_agreement_pvalue` tests whether the
            pair's guides have one effect. The intervals are not adjusted for selection.

        Raises
        ------
        PplciError
            If only one of `cause` and `outcome` is given.

        Examples
        --------
        >>> options = {"targets": {"non-targeting": []}, "unmeasured_targets": True}
        >>> screen = pplci.read("examples/screen.csv", intervention="guide", **options)
        >>> list(pplci.effects(screen).guide_effects("G01", "G11")["guide"])
        ['G01']
        """
        if cause is None and outcome is None:
            causes, outcomes, tests, *_ = self._find_rejections(fdr)
        elif cause is None or outcome is None:
            raise PplciError("Give both cause and outcome, or neither.")
        else:
            causes, outcomes = np.array([self._screen.locate((clean_name(cause), clean_name(outcome)))]).T
            tests = compare_guides(self._screen.fits, self._guides, causes, outcomes)
        table = self._tabulate_guide_effects(causes, outcomes)
        return table.assign(guide_agreement_pvalue=tests.agreement_pvalue[table.index]).reset_index(drop=True)

    def discoveries(self, fdr: float = 0.05, guide_filter: bool = True) -> pd.DataFrame:
        """The pairs that have an effect, with sets that are adjusted for the selection.

        Parameters
        ----------
        fdr
            The false discovery rate. It also bounds the false coverage rate of the selected sets.
        guide_filter
            Whether to leave out the pairs whose evidence rests on one of a target's several guides.

        Returns
        -------
        pandas.DataFrame
            The columns of `to_frame`, sorted by `pvalue`, with `alpha` as the sets' own. If a target has several
            guides, also `guide_count`, `guide_agreement_pvalue`, `other_guides_pvalue` and `rests_on_one_guide`.

        Examples
        --------
        >>> options = {"targets": {"non-targeting": []}, "unmeasured_targets": True}
        >>> screen = pplci.read("examples/screen.csv", intervention="guide", **options)
        >>> bool(pplci.effects(screen).discoveries(fdr=0.01)["qvalue"].max() < 0.01)
        True
        """
        with show_progress("Selecting"):
            return self._tabulate_discoveries(fdr, self._find_rejections(fdr).is_confirmed | (not guide_filter))

    @property
    def _nominal_alpha(self) -> float:
        return self._familywise_alpha or self._alpha

    @cached_property
    def _guides(self) -> Guides:
        return Guides.from_arms(self._screen.fits.arms)

    @property
    def _has_several_guides(self) -> bool:
        return bool((self._guides.counts > 1).any())

    def _find_rejections(self, fdr: float) -> Rejections:
        alpha = self._find_selection_alpha(fdr)
        if fdr not in self._rejections_by_fdr:
            self._rejections_by_fdr[fdr] = Rejections.from_fits(self._screen.fits, self._guides, alpha, fdr)
        return self._rejections_by_fdr[fdr]

    def _count_discoveries(self, fdr: float, discovery_count: int | None = None) -> Selection:
        """By default, the discoveries are those that the guides confirm."""
        rejections, total = self._find_rejections(fdr), self._count_rejections(self._find_selection_alpha(fdr))
        is_listed = rejections.is_confirmed | (discovery_count == total)
        removed_count = int((~is_listed).sum())
        return Selection(fdr, len(self), total - removed_count, removed_count)

    def _tabulate_discoveries(
        self, fdr: float, is_listed: Mask, max_rows: int | None = None, lists_others: bool = True
    ) -> pd.DataFrame:
        """The strongest of the screen's rejections that are marked in `is_listed`, and of those on other routes."""
        alpha, rejections = self._find_selection_alpha(fdr), self._find_rejections(fdr)
        indices = np.flatnonzero(is_listed)[:max_rows]
        table = self._screen.tabulate_pairs(rejections.causes[indices], rejections.outcomes[indices], alpha)
        if self._has_several_guides:
            table = pd.concat([table, rejections.tabulate_tests(indices)], axis=1)
        pvalues = self._screen.fits.pvalues[rejections.causes, rejections.outcomes]
        if self._others and len(others := self._others._tabulate_rejections(alpha)):
            pvalues = np.sort(np.append(pvalues, others["pvalue"].to_numpy(float)))
            table = pd.concat([table, align_columns(others, table)]) if lists_others else table
        table = table.sort_values("pvalue", kind="stable", ignore_index=True)[:max_rows]
        return insert_qvalues(table, compute_qvalues(pvalues, len(self))[pvalues.searchsorted(table["pvalue"])])

    def _tabulate_guide_effects(self, causes: Ints, outcomes: Ints) -> pd.DataFrame:
        fits = self._screen.fits
        return screen_guides.tabulate_guide_effects(fits, self._guides, causes, outcomes, self._nominal_alpha)

    def to_dict(self, pvalue: bool = False) -> dict[str, Any]:
        """The sets as plain JSON.

        Parameters
        ----------
        pvalue
            As for `to_frame`.

        Returns
        -------
        dict
            Its `effects` lists the rows of `to_frame`, and its `notes` hold for them all.

        Examples
        --------
        >>> options = {"targets": {"non-targeting": []}, "soft": True, "unmeasured_targets": True}
        >>> screen = pplci.read("examples/screen.csv", intervention="guide", **options)
        >>> len(pplci.effects(screen).to_dict()["effects"])
        458
        """
        return self._add_json_header({"effects": to_json_records(self.to_frame(pvalue)), "notes": list(self.notes)})

    def _draw(self, ax: Canvas) -> Axes:
        return screen_report.draw_heat_map(self._screen.fits, self._find_rejections(DEFAULT_FDR), ax)

    def plot_volcano(self, fdr: float = 0.05, ax: Canvas = None) -> Axes:
        """Draw each pair's p-value against its log2 fold change or, unless the values are counts, its shift.

        Parameters
        ----------
        fdr
            The false discovery rate of the pairs that are coloured.
        ax
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> options = {"targets": {"non-targeting": []}, "unmeasured_targets": True}
        >>> ax = pplci.effects(pplci.read("examples/screen.csv", intervention="guide", **options)).plot_volcano()
        """
        return screen_report.draw_volcano(self._screen.fits, self._find_rejections(fdr), ax)

    def plot_graph(self, ax: Canvas = None) -> Axes:
        """A screen has no such drawing, so this raises a `NotApplicableError`."""
        raise NotApplicableError("A screen's sets do not settle an order of its variables. Use plot().")

    def report(self, path: FilePath, fdr: float = 0.05) -> None:
        """Write one self-contained HTML page: plots, the discoveries, knock-downs, guides and a test of calibration.

        Parameters
        ----------
        path
            The file to write or replace.
        fdr
            The false discovery rate.

        Raises
        ------
        PplciError
            If the file cannot be written, or the data were read from it.

        Examples
        --------
        >>> options = {"targets": {"non-targeting": []}, "soft": True, "unmeasured_targets": True}
        >>> screen = pplci.read("examples/screen.csv", intervention="guide", **options)
        >>> pplci.effects(screen).report("screen.html", fdr=0.1)  # doctest: +SKIP
        """
        write_report(path, lambda: self._describe_report(fdr), self._data, self._screen.random_seed)

    def _describe(self) -> Description:
        if len(self) <= _MAX_PRINTED_PAIRS:
            table = self.to_frame()
            sets: Description = [
                Headline(self._format_headline()),
                screen_messages.tabulate_pairs(table),
                screen_messages.explain_measures(table),
            ]
        else:
            is_confirmed = self._find_rejections(DEFAULT_FDR).is_confirmed
            strongest = self._tabulate_discoveries(DEFAULT_FDR, is_confirmed, _MAX_PRINTED_DISCOVERIES)
            sets = _describe_strongest(self._count_discoveries(DEFAULT_FDR), strongest)
        others = self._others._describe() if self._others else []
        return [*sets, self._describe_context(), *others]

    def _describe_discoveries(self, fdr: float, discoveries: pd.DataFrame) -> Description:
        others: Description = [*self._others._list_warnings(), self._others._describe_context()] if self._others else []
        strongest = _describe_strongest(self._count_discoveries(fdr, len(discoveries)), discoveries)
        return [*strongest, self._describe_context(), *others]

    def _describe_context(self) -> Entries:
        fits, method = self._screen.fits, f"{self.solver.name}, from each cause's own experiment"
        assumptions = [
            "treated rows and controls are otherwise alike",
            "for an effect, though not for a shift, the intervention reaches the outcome only through the cause",
            *list_covariate_assumptions(self._data),
            describe_independence(self._data),
            *screen_messages.list_estimator_assumptions(fits),
            "no batch effect coincides with a target",
        ]
        if isinstance(fits, CountFits):
            method += ", by a negative binomial score test with permutation tail probabilities"
        else:
            assumptions.append(
                "an outcome that is normalised by a total is read as a share, which moves when other outcomes do"
            )
        entries = [
            Entry("Method", method),
            Entry("Assumes", "; ".join(assumptions)),
            Entry("Guarantee", messages.GUARANTEE_DESCRIPTIONS[self.guarantee]),
            Entry("Rows", screen_messages.format_sample_sizes(fits.arms)),
            *messages.list_role_entries(self._data),
            *messages.list_note_entries(self.notes),
        ]
        return Entries(entries)

    def _describe_report(self, fdr: float = DEFAULT_FDR) -> tuple[str, Description]:
        fits, selection, rejections = self._screen.fits, self._count_discoveries(fdr), self._find_rejections(fdr)
        counts = f"{selection.discovery_count:,} of {selection.pair_count:,}"
        strongest = self._tabulate_discoveries(fdr, rejections.is_confirmed, _MAX_REPORTED_DISCOVERIES)
        sections: Description = [
            Heading("Answer"),
            Headline(f"Pairs with an effect, at a false discovery rate of {selection.format_fdr()}", counts),
            *selection.describe_caveats(),
            *screen_report.describe_plots(fits, rejections),
            *screen_report.describe_discovery_section(selection, strongest),
            *screen_report.describe_target_section(self.target_shifts(fdr)),
        ]
        if self._has_several_guides:
            removed = self._tabulate_discoveries(fdr, ~rejections.is_confirmed, _MAX_REPORTED_DISCOVERIES, False)
            effects = self._tabulate_guide_effects(*(each[:_MAX_REPORTED_GUIDE_PAIRS] for each in rejections[:2]))
            sections += screen_report.describe_guide_section(self.guide_shifts(), effects, removed)
        sections += [
            *screen_report.describe_calibration_section(fits, calibrate_screen(fits, self._screen.random_seed), fdr),
            Heading("Method and assumptions"),
            self._describe_context(),
            Paragraph("Left out: the model check and the order of the variables. An experiment rests on neither."),
        ]
        return "What did each target move?", sections


def _describe_strongest(selection: Selection, strongest: pd.DataFrame) -> Description:
    description = selection.describe(screen_messages.tabulate_pairs(strongest))
    if len(strongest):
        description.append(screen_messages.explain_measures(strongest))
    if selection.discovery_count > len(strongest):
        description.append(Paragraph("These are the strongest. For all, see discoveries() or --discoveries."))
    return description
