"""Graphs as tables: an edge list, with a row for each edge, or an adjacency matrix, with a cell for each pair.

Tools disagree on whether the rows or the columns of a matrix are the causes, so that is never guessed.
"""

import csv
import itertools
import re
from typing import Literal

import numpy as np

from pplci.arrays import Floats, Mask
from pplci.errors import ModelError
from pplci.graph.mixed_graph import EdgeKind, MixedGraph, is_backward_arrow
from pplci.io.graphs.drawing import Mark, format_arrow
from pplci.io.tables.cells import MISSING_TEXTS, infer_decimal_mark, looks_numeric, parse_numbers
from pplci.io.tables.formats.text import detect_delimiter
from pplci.names import clean_name, find_name

type CausesIn = Literal["rows", "columns"]
type Row = list[str]

# A title and notes may precede the header, within this many rows.
_MAX_HEADER_ROW = 20
_GRAPH_SYNTAX = re.compile(r"->|<-|--|[→←↔{\[]")
# Not a comment, and with a delimiter that graph text does not use.
_HEADER_LINE = re.compile(r"(?!#|/[/*]).*[,\t]")

# Matching column names, the least ambiguous first: "source" may also head a column of citations.
_ENDPOINT_HEADERS = (
    ("from", "to"),
    ("cause", "effect"),
    ("parent", "child"),
    ("source", "target"),
    ("src", "dst"),
    ("tail", "head"),
    ("cause", "outcome"),
)
_SOURCE_HEADERS = {source for source, _ in _ENDPOINT_HEADERS}
_TARGET_HEADERS = {target for _, target in _ENDPOINT_HEADERS}
_WEIGHT_HEADERS = {"weight", "coefficient"}
_KIND_HEADERS = {"type", "kind", "direction", "dir", "edge", "edgetype", "arrow", "interaction", "relation"}
_ARROW_OF_WORD = {
    **dict.fromkeys(("undirected", "unoriented", "none"), "--"),
    **dict.fromkeys(("bidirected", "bidirectional", "both", "mutual", "confounded"), "<->"),
    **dict.fromkeys(("back", "backward", "reverse", "reversed"), "<-"),
}
_ARROW = re.compile("(?!-$)[<o@]?-+[>o@]?|[→←↔]")

# These codings fill both cells of an edge, each with the mark at one endpoint.
_CAUSAL_LEARN_MARKS = {-1: Mark.TAIL, 1: Mark.HEAD, 2: Mark.CIRCLE}
_PCALG_PAG_MARKS = {1: Mark.CIRCLE, 2: Mark.HEAD, 3: Mark.TAIL}


def is_table(text: str) -> bool:
    """For text, or a file with an unspecific suffix. Graph text has an arrow or a bracket, and no comma list."""
    first_line, _, rest = text.strip().partition("\n")
    if not rest:
        return False
    if _GRAPH_SYNTAX.search(text) is None:
        return _has_header(text)
    return _GRAPH_SYNTAX.search(first_line) is None and _HEADER_LINE.match(first_line) is not None and _has_header(text)


def _has_header(text: str) -> bool:
    header, *body = _parse_rows(text) or [[]]
    if all(map(looks_numeric, header)) and not _has_zero_diagonal(len(header), body):
        # An edge list of numbered nodes, without a header.
        return False
    return _find_endpoint_columns(header) is not None or _is_matrix(*_align_rows(header, body))


def _has_zero_diagonal(node_count: int, rows: list[Row]) -> bool:
    """Whether the last `node_count` columns of `rows` form a square with zeros on its diagonal."""
    if len(rows) != node_count or any(len(row) < node_count for row in rows):
        return False
    return all(not row[index - node_count].strip("0.") for index, row in enumerate(rows))


def parse_table(text: str, causes_in: CausesIn | None) -> MixedGraph:
    rows = _parse_rows(text)
    for index, cells in enumerate(rows[:_MAX_HEADER_ROW]):
        header, body = _align_rows(cells, rows[index + 1 :])
        endpoints = _find_endpoint_columns(header)
        if _is_matrix(header, body) and (endpoints is None or _is_unambiguous_matrix(header, body, *endpoints)):
            graph = _parse_adjacency_matrix(header, body, causes_in)
        elif endpoints is not None:
            graph = _parse_edge_list(header, body, *endpoints)
        else:
            continue
        graph.sort_edges()
        return graph
    raise ModelError("Expected an edge list under the header 'from,to', or a square adjacency matrix under its names.")


def _is_unambiguous_matrix(header: Row, rows: list[Row], source_column: int, target_column: int) -> bool:
    """For a square table whose header has words such as "source" and "outcome", which may be variables."""
    if _has_row_names(header, rows):
        return True
    # A matrix of a DAG has a row of zeros, which as an edge would lead from a node to itself.
    return any(row[source_column] == row[target_column] for row in rows)


def _parse_rows(text: str) -> list[Row]:
    """Blank rows are skipped."""
    lines = text.splitlines(keepends=True)
    rows = _split_lines(lines, detect_delimiter(lines))
    if all(len(row) == 1 for row in rows):
        # As R's write.table does by default.
        return _split_lines([line.strip() for line in lines], " ")
    return rows


def _split_lines(lines: list[str], delimiter: str) -> list[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    cleaned = ([clean_name(cell) for cell in row] for row in reader)
    return [row for row in cleaned if any(row)]


def _align_rows(header: Row, rows: list[Row]) -> tuple[Row, list[Row]]:
    """The header and the rows, cut or padded to end with the last non-empty column."""
    if _lacks_corner_cell(header, rows):
        header = ["", *header]
    width = max((index + 1 for row in [header, *rows] for index, cell in enumerate(row) if cell), default=0)
    header, *rows = ((row + [""] * width)[:width] for row in [header, *rows])
    return header, rows


def _lacks_corner_cell(header: Row, rows: list[Row]) -> bool:
    """R's write.table starts each row with its name or number, and gives that column no cell in the header."""
    if not rows or any(len(row) != len(header) + 1 for row in rows) or not any(row[-1] for row in rows):
        return False
    row_names = {row[0] for row in rows}
    if len(row_names) < len(rows):
        return False
    return all(name.isdigit() for name in row_names) or row_names == set(header)


def _parse_numbers(cells: list[str]) -> Floats:
    """An empty cell gives NaN."""
    decimal_mark = infer_decimal_mark(cells, "The file", ambiguous_marks="")
    values, invalid_index = parse_numbers(np.array(cells, object), decimal_mark)
    if invalid_index is None and np.isinf(values).any():
        invalid_index = int(np.isinf(values).argmax())
    if invalid_index is not None:
        raise ModelError(f"Expected a number, but found {cells[invalid_index]!r}.")
    return values


def _find_endpoint_columns(header: Row) -> tuple[int, int] | None:
    """The columns of the causes and the effects, if this is the header of an edge list."""
    names = [cell.casefold() for cell in header]
    sources = [name for name in names if name in _SOURCE_HEADERS]
    targets = [name for name in names if name in _TARGET_HEADERS]
    for source, target in (*_ENDPOINT_HEADERS, *itertools.product(sources, targets)):
        if source in names and target in names:
            return names.index(source), names.index(target)
    return None


def _parse_edge_list(header: Row, rows: list[Row], source_column: int, target_column: int) -> MixedGraph:
    names = [_normalize_word(cell) for cell in header]
    if {"strength", "direction"} <= set(names) and all(row[names.index("direction")][:1].isdigit() for row in rows):
        raise ModelError("This is bnlearn's table of arc strengths, not a graph. Save the arcs of averaged.network().")
    weight_column = next((index for index, name in enumerate(names) if name in _WEIGHT_HEADERS), None)
    weights = _parse_numbers(["" if weight_column is None else row[weight_column] for row in rows])

    graph = MixedGraph()
    for row, weight in zip(rows, weights, strict=True):
        source, target = row[source_column], row[target_column]
        if not source or not target:
            raise ModelError(f"The edge {source!r} -> {target!r} lacks an end.")
        arrow = _get_arrow(names, row)
        if is_backward_arrow(arrow):
            raise ModelError(f"{source} {arrow} {target} points backwards. Put the cause in the first column.")
        graph.add_edge(source, arrow, target, {} if np.isnan(weight) else {"weight": float(weight)})
    if [name for name in names if name] == ["from", "to"]:
        _merge_opposite_arcs(graph)
    return graph


def _normalize_word(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _get_arrow(names: list[str], row: Row) -> str:
    """Any other kind, such as "activates", describes a directed edge."""
    for name, cell in zip(names, row, strict=True):
        if _ARROW.fullmatch(cell) and (name in _KIND_HEADERS or len(cell) > 2 or cell in ("<-", "←", "↔")):
            return cell
        if name in _KIND_HEADERS and _normalize_word(cell) in _ARROW_OF_WORD:
            return _ARROW_OF_WORD[_normalize_word(cell)]
        if name == "directed" and cell.casefold() in ("false", "f", "no", "0"):
            return "--"
    return "->"


def _merge_opposite_arcs(graph: MixedGraph) -> None:
    """bnlearn lists an undirected edge once in each direction."""
    arcs = {arc: index for index, arc in enumerate(graph.get_edges())}
    edges = []
    for edge in graph.edges:
        opposite = arcs.get((edge.second, edge.first))
        if opposite is None or edge.first == edge.second or edge.kind is not EdgeKind.DIRECTED:
            edges.append(edge)
        elif arcs[edge.first, edge.second] < opposite:
            edges.append(edge._replace(kind=EdgeKind.UNDIRECTED, arrow="--"))
    graph.edges = edges


def _is_matrix(header: Row, body: list[Row]) -> bool:
    """Whether a square of numbers follows, with or without a first column of names."""
    if not body or len(header) < 2 or len(header) - len(body) not in (0, 1) or not all(header[1:]):
        return False
    return all(looks_numeric(cell) or cell.casefold() in (*MISSING_TEXTS, "true", "false") for cell in body[0][1:])


def _has_row_names(header: Row, rows: list[Row]) -> bool:
    return sorted(row[0].casefold() for row in rows) == sorted(name.casefold() for name in header[1:])


def _parse_adjacency_matrix(header: Row, rows: list[Row], causes_in: CausesIn | None) -> MixedGraph:
    names = header[-len(rows) :]
    matrix = _parse_matrix_values(header, rows)
    graph = MixedGraph({name: {} for name in names})
    is_confounded = _find_confounded_pairs(matrix, names, rows, causes_in)
    matrix = np.nan_to_num(matrix)
    values = set(matrix[matrix != 0].tolist())
    is_lingam = is_confounded.any()
    for first, second in np.argwhere(np.triu(is_confounded)):
        graph.add_edge(names[first], "<->", names[second])

    fills_both_cells = np.array_equal(matrix != 0, matrix.T != 0) and not matrix.diagonal().any()
    if fills_both_cells and not values <= {1} and not is_lingam:
        if values <= set(_CAUSAL_LEARN_MARKS):
            _add_marked_edges(graph, matrix, _CAUSAL_LEARN_MARKS)
            return graph
        if values <= set(_PCALG_PAG_MARKS):
            # pcalg puts the mark at the column's node.
            _add_marked_edges(graph, matrix.T, _PCALG_PAG_MARKS)
            graph.ancestral_kind = "PAG" if 1 in values else "MAG"
            return graph

    if -1 in values and values <= {-1, 1} and not is_lingam:
        raise ModelError(
            "The matrix holds only -1, 0 and 1, so it is LiNGAM's prior knowledge, not a graph: -1 is unknown, 0 is no "
            "path and 1 is a path. Load the fitted adjacency_matrix_, or declare a known order with tiers (--tier). "
            "If the entries are signs or weights of edges, use an edge list with the header 'from,to,weight'."
        )

    if not np.array_equal(matrix, matrix.T):
        corner = header[0] if len(header) > len(rows) else ""
        causes_in = causes_in or _parse_corner(corner) or ("columns" if is_lingam else None)
        if causes_in is None:
            raise ModelError(
                "The adjacency matrix does not say which way it runs, and tools disagree. Give Model.load "
                "causes_in='rows' (--causes-in rows) if each row is a cause, as networkx, igraph and bnlearn write it, "
                "or 'columns' if each column is, as pcalg and LiNGAM do. In text or a DataFrame, name the index "
                "'cause' or 'effect' for what each row is."
            )
        if causes_in == "columns":
            matrix = matrix.T
    is_weighted = not values <= {1}
    for source, target in np.argwhere(matrix):
        if is_weighted:
            graph.add_edge(names[source], "->", names[target], {"weight": float(matrix[source, target])})
        elif source == target or not matrix[target, source]:
            graph.add_edge(names[source], "->", names[target])
        elif source < target:
            # As pcalg and bnlearn write it.
            graph.add_edge(names[source], "--", names[target])
    return graph


def _find_confounded_pairs(matrix: Floats, names: Row, rows: list[Row], causes_in: CausesIn | None) -> Mask:
    """LiNGAM writes NaN in both cells of a pair with a latent confounder. Both arrays are `(node, node)`."""
    # A missing value means "no edge" only if no other cell has a 0.
    is_missing = np.isnan(matrix) & ~np.eye(len(matrix), dtype=bool) & (matrix == 0).any()
    cells = {cell.casefold() for row in rows for cell in row[-len(rows) :]}
    # pandas writes NaN as an empty cell, and the zeros of the same column as 0.0.
    is_nan = causes_in == "columns" or "nan" in cells or cells >= {"", "0.0"}
    for row, column in np.argwhere(is_missing & ~(is_missing.T & is_nan)):
        raise ModelError(
            f"The cell in row {names[row]} and column {names[column]} is empty, where others hold 0. For a hidden "
            "common cause, write nan in both cells of the pair, as LiNGAM does. Otherwise write the cell's number."
        )
    return is_missing


def _parse_corner(corner: str) -> CausesIn | None:
    """The corner heads the rows' names, as in "cause". It may then name the columns too, as in "from/to"."""
    words = re.findall(r"[a-z]+", corner.casefold())
    if words and words[0] in _SOURCE_HEADERS and _TARGET_HEADERS.issuperset(words[1:]):
        return "rows"
    if words and words[0] in _TARGET_HEADERS and _SOURCE_HEADERS.issuperset(words[1:]):
        return "columns"
    return None


def _add_marked_edges(graph: MixedGraph, matrix: Floats, marks: dict[int, Mark]) -> None:
    """Each cell holds the mark at its row's node."""
    names = list(graph.nodes)
    for left, right in np.argwhere(np.triu(matrix)):
        arrow = format_arrow(marks[int(matrix[left, right])], marks[int(matrix[right, left])])
        graph.add_edge(names[left], arrow, names[right])


def _parse_matrix_values(header: Row, rows: list[Row]) -> Floats:
    """The numbers, with the rows in the order of the columns."""
    node_count = len(rows)
    columns = header[-node_count:]
    row_names = _get_row_names(header, rows)
    if sorted(row_names) != sorted(set(columns)):
        raise ModelError("An adjacency matrix needs the same distinct names for its rows and its columns.")
    matrix = _parse_numbers([cell for row in rows for cell in row[-node_count:]]).reshape(node_count, node_count)
    return matrix[[row_names.index(name) for name in columns]]


def _get_row_names(header: Row, rows: list[Row]) -> Row:
    if len(header) == len(rows):
        return header
    columns = header[1:]
    cells = [row[0] for row in rows]
    # pandas numbers unnamed rows from 0, and R from 1.
    is_numbered = any(cells == [str(start + row) for row in range(len(rows))] for start in (0, 1))
    if is_numbered and not header[0] and not _has_row_names(header, rows):
        return columns
    indices = [find_name(name, columns) for name in cells]
    return [name if index is None else columns[index] for name, index in zip(cells, indices, strict=True)]
