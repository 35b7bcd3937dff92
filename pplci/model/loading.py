"""Load a model from a model file, another tool's graph or knowledge file, or the bundled models."""

import os
from collections.abc import Callable
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

from pplci.errors import ModelError, PplciError, suggest_name
from pplci.files import FilePath, read_declaration
from pplci.io.graphs.formats import read_graph, translate_parser_errors
from pplci.io.graphs.tabular import CausesIn
from pplci.io.graphs.tetrad import is_knowledge_file, parse_knowledge_file
from pplci.model.options import ModelOptions


def list_bundled_models() -> dict[str, Traversable]:
    """Return the files of the models that come with the package, by name."""
    files = sorted(resources.files("pplci_models").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".toml"): file for file in files if file.name.endswith(".toml")}


def load_model[Model](path: FilePath, constructor: Callable[..., Model], causes_in: CausesIn | None = None) -> Model:
    """Call `constructor` with the arguments that a file or a bundled model declares. Errors name the file."""
    if causes_in not in (None, "rows", "columns"):
        raise ModelError(f"causes_in must be 'rows' or 'columns', not {causes_in!r}.")
    file = _find_model_file(path)
    text = read_declaration(file)
    try:
        return constructor(**_parse_options(file.suffix.lower(), text, causes_in))
    except PplciError as error:
        raise ModelError(f"{path}: {error}") from error


def _find_model_file(path: FilePath) -> Path:
    # Unlike `Path.exists`, this accepts a name that is too long for a path, such as a graph's text.
    if os.path.exists(path):
        return Path(path)
    bundled = list_bundled_models()
    for name, file in bundled.items():
        if name.casefold() == str(path).casefold():
            return Path(str(file))
    raise ModelError(f"There is no file or bundled model {str(path)!r}. {suggest_name(path, bundled)}")


def _parse_options(suffix: str, text: str, causes_in: CausesIn | None) -> ModelOptions:
    with translate_parser_errors():
        if suffix == ".toml":
            # Only this kind of file needs pydantic, which is slow to import.
            from pplci.model.model_file import parse_model_file

            return parse_model_file(text)
        if is_knowledge_file(text):
            return {**parse_knowledge_file(text)}
        return {"graph": read_graph(suffix, text, causes_in)}
