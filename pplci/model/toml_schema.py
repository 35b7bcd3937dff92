"""TOML validated against a schema, with errors that name the key. Model files and study files use it."""

import tomllib
from collections.abc import Sequence
from typing import TYPE_CHECKING, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from pplci.errors import ModelError, suggest_name

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

_MAX_REPORTED_ERRORS = 4
"""One mistake can fail every alternative of a union type, and a longer list would obscure the first."""


class Section(BaseModel):
    """A table of a TOML file. A field that it does not declare is an error."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


def parse_toml[Schema: Section](text: str, schema: type[Schema]) -> Schema:
    """Parse and validate `text`, or raise `ModelError`."""
    try:
        return validate_toml(tomllib.loads(text), schema)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"Not valid TOML: {error}.") from error


def validate_toml[Schema: Section](content: object, schema: type[Schema]) -> Schema:
    """Validate `content` that is already parsed, or raise `ModelError`."""
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        message = "; ".join(_format_error(details, schema) for details in error.errors()[:_MAX_REPORTED_ERRORS])
        raise ModelError(message if message.endswith("?") else f"{message}.") from error


def _format_error(details: "ErrorDetails", schema: type[Section]) -> str:
    key = ".".join(map(str, details["loc"]))
    if details["type"] != "extra_forbidden":
        return f"{key}: {details['msg']}"
    *path, name = details["loc"]
    return f"{key}: no such field. {suggest_name(name, _list_fields(schema, path))}".rstrip(". ")


def _list_fields(annotation: object, path: Sequence[str | int]) -> list[str]:
    """Return the fields of the section that `path` leads to, through sections, lists and dictionaries."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        fields = annotation.model_fields
        return _list_fields(fields[str(path[0])].annotation, path[1:]) if path else list(fields)
    entry_types = get_args(annotation)
    return _list_fields(entry_types[-1], path[1:]) if entry_types else []
