"""Reading the small files that users write, and writing results safely."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pplci.errors import PplciError

type FilePath = str | os.PathLike[str]

MAX_DECLARATION_BYTES = 5_000_000
"""Far above any model that a person writes, so a larger file is probably data."""

_FORMAT_SUFFIXES = frozenset(
    ".csv .tsv .parquet .pq .xlsx .xls .json .toml .html .htm .nc .png .svg .pdf .jpg .jpeg .docx".split()  # noqa: SIM905
)
"""Other programs infer a format from these suffixes. Any other says nothing of what a file holds."""

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
"""The candidates for detection. The few words in a table are too little text to tell legacy code pages apart."""


def detect_encoding(content: bytes, name: object, error_type: type[PplciError] = PplciError) -> str:
    """The encoding of `content`, which comes from the file `name`. Binary content raises `error_type`."""
    import chardet

    result = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS, prefer_superset=True)
    if result["encoding"] is None:
        raise error_type(
            f"{name} is not a text file, but binary ({result['mime_type']}). pplci cannot read that format here. "
            "If it is compressed, archived or piped, pass the extracted file."
        )
    return result["encoding"]


def read_declaration(path: FilePath) -> str:
    """The text of a model, graph or study file."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_DECLARATION_BYTES + 1)
    except OSError as error:
        raise PplciError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > MAX_DECLARATION_BYTES:
        raise PplciError(f"{path} is past the limit of {MAX_DECLARATION_BYTES:,} bytes for a model or study.")
    try:
        text = content.decode(detect_encoding(content, path))
    except UnicodeError as error:
        raise PplciError(f"{path} has an unsupported text encoding. Save it as UTF-8.") from error
    if not text.strip():
        raise PplciError(f"{path} is empty.")
    return "\n".join(text.splitlines()) + "\n"


def require_writable(path: FilePath, inputs: Iterable[FilePath] = ()) -> None:
    """`path` must name a regular file in a directory that exists, and be none of the `inputs`."""
    target = Path(path)
    try:
        exists = target.exists()
    except OSError as error:
        raise PplciError(f"Cannot write {path}: {error.strerror}.") from error
    if exists and any(Path(source).exists() and target.samefile(source) for source in inputs):
        raise PplciError(f"{path} is an input, and would be overwritten. Choose another name for the output.")
    if exists and not target.is_file():
        raise PplciError(f"Cannot write {path}: it is not a regular file. Give a file's name.")
    if not target.parent.is_dir():
        raise PplciError(f"Cannot write {path}: the directory {target.parent} does not exist.")
    if not os.access(target.parent, os.W_OK):
        raise PplciError(f"Cannot write {path}: the directory {target.parent} is read-only.")
    if exists and not os.access(target, os.W_OK):
        raise PplciError(f"Cannot write {path}: the file is read-only.")


def require_suffix(path: FilePath, content: str, *suffixes: str) -> None:
    """A file of this `content`, such as "an HTML page", must not be named as if it had another format."""
    suffix = Path(path).suffix.lower()
    if suffix in _FORMAT_SUFFIXES and suffix not in suffixes:
        raise PplciError(
            f"Cannot write {path}: it would hold {content}, not {suffix}. End the name with {suffixes[0]}."
        )


def require_html_suffix(path: FilePath) -> None:
    require_suffix(path, "an HTML page", ".html", ".htm")


def require_netcdf_suffix(path: FilePath) -> None:
    require_suffix(path, "NetCDF", ".nc")


@contextmanager
def write_atomically(path: FilePath, inputs: Iterable[FilePath] = ()) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once it is completely written."""
    require_writable(path, inputs)
    target = Path(path).resolve()
    temporary_path = target.with_name(f".{secrets.token_hex(4)}.{target.name}")
    try:
        yield temporary_path
        # A private file stays private. There may be none yet, and not every file system has permissions.
        with suppress(OSError):
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        raise PplciError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        # In a read-only directory even removing nothing fails.
        with suppress(OSError):
            temporary_path.unlink()


def write_text(path: FilePath, text: str, inputs: Iterable[FilePath] = ()) -> None:
    """Write UTF-8, atomically."""
    with write_atomically(path, inputs) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")
