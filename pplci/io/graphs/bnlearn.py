"""bnlearn's model strings, such as "[a][b][c|a:b]": each node in brackets, with its parents after a bar."""

import re

from pplci.errors import ModelError
from pplci.graph.mixed_graph import MixedGraph
from pplci.names import clean_name

# R prints a string as `[1] "..."`.
_MODEL_STRING = re.compile(r"""\s*(?:\[1\]\s*(?="))?["']?(?P<nodes>(?:\[[^\[\]]*\]\s*)++)["']?\s*""")
_NODE = re.compile(r"\[([^\[\]]*)\]")


def is_model_string(text: str) -> bool:
    return _MODEL_STRING.fullmatch(text) is not None


def parse_model_string(text: str) -> MixedGraph:
    match = _MODEL_STRING.fullmatch(text)
    assert match is not None
    parents_of: dict[str, list[str]] = {}
    for entry in _NODE.findall(match["nodes"]):
        raw_name, bar, raw_parents = entry.partition("|")
        name = clean_name(raw_name)
        parents = [clean_name(parent) for parent in raw_parents.split(":")] if bar else []
        if not name or not all(parents) or "|" in raw_parents:
            raise ModelError(f"Expected [node] or [node|parent:parent] in the model string, but found [{entry}].")
        if name in parents_of:
            raise ModelError(f"The model string gives {name!r} twice.")
        parents_of[name] = parents

    graph = MixedGraph({name: {} for name in parents_of})
    for name, parents in parents_of.items():
        for parent in parents:
            graph.add_edge(parent, "->", name)
    return graph
