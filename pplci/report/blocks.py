"""The blocks with which a result describes itself, and their rendering as plain text. `html` renders them too."""

import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, assert_never

from pplci.report import Figure
from pplci.value_set import ValueSet

LINE_WIDTH = 100
_COLUMN_SEPARATOR = "  "


class WarningBlock(NamedTuple):
    """A prominent warning about the blocks that follow."""

    text: str


class Headline(NamedTuple):
    """What is shown and, if it fits on a line, the answer itself. It is never wrapped."""

    text: str
    answer: str | None = None


class Heading(NamedTuple):
    """The start of a section."""

    text: str


class Paragraph(NamedTuple):
    text: str


class Bullets(NamedTuple):
    items: Sequence[str]


class Entry(NamedTuple):
    label: str
    text: str


class Entries(NamedTuple):
    """A list of labelled values. The block is omitted if `entries` is empty."""

    entries: Sequence[Entry]


class Explanation(NamedTuple):
    """A statement, with supporting entries indented beneath it."""

    text: str
    entries: Sequence[Entry]


class Table(NamedTuple):
    """The block is omitted if it has neither `rows` nor a `header`."""

    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()
    searchable: bool = False
    """Whether a page scrolls the table, and adds a box that filters its rows."""


class Plot(NamedTuple):
    """Rendered only in HTML, and omitted if `draw` raises `NotApplicableError` or `BudgetError`."""

    draw: Callable[[Figure], object]
    caption: str


Block = WarningBlock | Headline | Heading | Paragraph | Bullets | Entries | Explanation | Table | Plot
Description = list[Block]


class Title(NamedTuple):
    """The title of a plot."""

    text: str
    warning: str | None = None
    """Drawn under `text`. It turns both red."""


class SetRow(NamedTuple):
    """One row of a forest plot."""

    label: str
    values: ValueSet
    has_guarantee: bool


def render_text(description: Description) -> str:
    """The blocks, with a blank line between them."""
    blocks = [_render_block(block) for block in description]
    return _escape_control_characters("\n\n".join(block for block in blocks if block))


def format_table(rows: Iterable[Sequence[object]]) -> str:
    """The rows, in left-aligned columns."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(_COLUMN_SEPARATOR.join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def _render_block(block: Block) -> str:
    match block:
        case Headline():
            return block.text if block.answer is None else f"{block.text}: {block.answer}"
        case WarningBlock() | Heading() | Paragraph():
            return _wrap_text(block.text)
        case Bullets():
            return "\n".join(_wrap_text(item, label="- ") for item in block.items)
        case Entries():
            return _format_entries(block.entries)
        case Explanation():
            return _wrap_text(block.text) + "\n" + _format_entries(block.entries, indent=_COLUMN_SEPARATOR)
        case Table():
            return format_table([block.header, *block.rows] if block.header else block.rows)
        case Plot():
            return ""
        case _:
            assert_never(block)


def _wrap_text(text: str, label: str = "") -> str:
    """`text` after `label`, with a hanging indent. Names are never broken."""
    return textwrap.fill(
        text,
        LINE_WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _format_entries(entries: Sequence[Entry], indent: str = "") -> str:
    width = max((len(entry.label) for entry in entries), default=0)
    return "\n".join(_wrap_text(entry.text, indent + entry.label.ljust(width) + _COLUMN_SEPARATOR) for entry in entries)


def _escape_control_characters(text: str) -> str:
    """Control characters in a name would otherwise be interpreted by the terminal."""
    return "".join(
        character if character.isprintable() or character == "\n" else character.encode("unicode_escape").decode()
        for character in text
    )
