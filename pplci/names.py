"""Names of columns and labels, as people type them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from pplci.errors import DataError, suggest_name

FORMULA_PREFIXES = ("=", "+", "-", "@")
"""A spreadsheet runs a cell that starts so. Our CSV puts an apostrophe first, which reading takes off."""

_UNNAMED = re.compile(r"|Unnamed: \d+|__index_level_\d+__")


def clean_name(name: object) -> str:
    """Text without stray spaces. A spreadsheet's 3.0 is the name 3."""
    if isinstance(name, float) and name.is_integer():
        name = int(name)
    text = unicodedata.normalize("NFC", " ".join(str(name).replace("\ufeff", "").split()))
    is_escaped_formula = text.startswith("'") and text[1:].startswith(FORMULA_PREFIXES)
    return text[1:] if is_escaped_formula else text


def as_names(names: object) -> list[str]:
    """One name, or any collection of names, as a list."""
    if names is None:
        return []
    if isinstance(names, str) or not isinstance(names, Iterable):
        return [clean_name(names)]
    return [clean_name(name) for name in names]


def is_unnamed(name: str) -> bool:
    """Whether a header cell is empty, or holds what pandas writes for a column or an index without a name."""
    return _UNNAMED.fullmatch(name) is not None


def get_natural_sort_key(text: str) -> list[str | int]:
    """A sorting key under which "plate 2" comes before "plate 10"."""
    pieces = re.split(r"(\d+)", text)
    return [int(piece) if piece.isdecimal() else piece for piece in pieces]


def find_name(name: str, known_names: Sequence[str]) -> int | None:
    """The index of `name`, or of the only name that differs from it in letter case alone."""
    if name in known_names:
        return known_names.index(name)
    matches = [index for index, other in enumerate(known_names) if other.casefold() == name.casefold()]
    return matches[0] if len(matches) == 1 else None


class NameIndex:
    """`find_name` and `locate_column`, for many look-ups among many names."""

    def __init__(self, known_names: Iterable[str]) -> None:
        self.names: list[str] = []
        self._exact: dict[str, int] = {}
        self._folded: dict[str, int | None] = {}
        for name in known_names:
            self.add(name)

    def add(self, name: str) -> int:
        index, folded = len(self.names), name.casefold()
        self.names.append(name)
        self._exact.setdefault(name, index)
        self._folded[folded] = None if folded in self._folded else index
        return index

    def __contains__(self, name: str) -> bool:
        return name in self._exact

    def find(self, name: str) -> int | None:
        return self._exact.get(name, self._folded.get(name.casefold()))

    def locate(self, name: str, source_name: str) -> int:
        index = self.find(name)
        return locate_column(name, self.names, source_name) if index is None else index


def locate_column(name: str, known_names: Sequence[str], source_name: str) -> int:
    """The index of the column `name`. If there is none, the error says that `source_name` lacks it."""
    index = find_name(name, known_names)
    if index is None:
        raise DataError(f"{source_name} has no column {name!r}. {suggest_name(name, known_names)}")
    return index
