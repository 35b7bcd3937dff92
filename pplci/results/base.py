"""What all results share: printing, notebook output, pickling, the JSON header, plots and HTML reports."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from importlib.metadata import version
from typing import Any, Self

from pplci.dataset.dataset import Dataset
from pplci.dataset.serialization import strip_large_dataset
from pplci.files import FilePath, require_html_suffix, require_writable, write_text
from pplci.problem.question import Question
from pplci.progress import show_progress
from pplci.report import Axes, Canvas
from pplci.report.blocks import Description, Heading, Paragraph, render_text
from pplci.version import RESULT_FORMAT, __version__

_REPORTED_LIBRARIES = ("numpy", "scipy", "numba", "pymc", "pytensor", "arviz")


class Result(ABC):
    """A result whose text and HTML come from one description. A dataclass needs `repr=False` to inherit them."""

    @abstractmethod
    def _describe(self) -> Description:
        """The blocks that the result prints."""

    @staticmethod
    def _add_json_header(fields: dict[str, Any]) -> dict[str, Any]:
        return {"format": RESULT_FORMAT, **fields}

    def __repr__(self) -> str:
        # The deferred model check may run here.
        with show_progress("Checking the answer"):
            return render_text(self._describe())

    def _repr_html_(self) -> str:
        from pplci.report.html import render_fragment

        with show_progress("Checking the answer"):
            return render_fragment(self._describe())

    def __getstate__(self) -> dict[str, Any]:
        """A pickle omits the observations of a large dataset, so the lazy values that are printed are cached first."""
        data = getattr(getattr(self, "question", self), "data", None)
        if data is None or strip_large_dataset(data) is data:
            return vars(self)
        self._describe()
        return vars(self) | ({"data": strip_large_dataset(data)} if "data" in vars(self) else {})

    def __copy__(self) -> Self:
        """Unlike a pickle, a copy keeps the observations."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        duplicate = memo[id(self)] = self.__copy__()
        vars(duplicate).update(deepcopy(vars(self), memo))
        return duplicate


class PlottableResult(Result):
    """A result that has a plot on one set of axes."""

    @abstractmethod
    def _draw(self, ax: Canvas) -> Axes:
        """Implementations import their plot function on use, as matplotlib is slow to load."""

    def plot(self, ax: Canvas = None) -> Axes:
        """Draw the result. The description of its class says what is shown.

        Parameters
        ----------
        ax
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> ax = pplci.effect(data, "dose", "response").plot()
        """
        return self._draw(ax)


class ReportableResult(PlottableResult):
    """A result that can also be written as an HTML page."""

    @property
    @abstractmethod
    def question(self) -> Question:
        """The `Question` that was answered."""

    @abstractmethod
    def _describe_report(self) -> tuple[str, Description]:
        """The title and the sections of the page."""

    def report(self, path: FilePath) -> None:
        """Write one self-contained HTML page, with the answers, their assumptions and their checks.

        Parameters
        ----------
        path
            The file to write or replace.

        Raises
        ------
        PplciError
            If the file cannot be written, or the data were read from it.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.effects(data).report("effects.html")  # doctest: +SKIP
        """
        write_report(path, self._describe_report, self.question.data, self.question.random_seed)


def write_report(
    path: FilePath, describe: Callable[[], tuple[str, Description]], data: Dataset, random_seed: int
) -> None:
    """Write a page that ends with the seed and the versions. `describe` is slow, so `path` is validated first."""
    from pplci.report.html import render_page

    require_html_suffix(path)
    require_writable(path, data.sources)
    versions = [f"pplci {__version__}", f"Python {platform.python_version()}"]
    versions += [f"{library} {version(library)}" for library in _REPORTED_LIBRARIES]
    footer: Description = [
        Heading("Versions and seed"),
        Paragraph(f"Random seed {random_seed}. {', '.join(versions)}."),
    ]
    with show_progress("Writing the report"):
        title, sections = describe()
        write_text(path, render_page(title, [*sections, *footer]), data.sources)
