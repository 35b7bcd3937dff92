"""AnnData's .h5ad files, dense or sparse, through anndata. The matrix stays in the file until rows are requested."""

import sys
import warnings
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from pplci.errors import DataError
from pplci.io.tables.formats.frames import AnnDataAxes, build_anndata_table
from pplci.io.tables.formats.source import Source, compute_file_fingerprint, import_extra, translate_errors
from pplci.io.tables.table import Table

_LAST_PYTHON_WITH_H5PY = (3, 14)


@dataclass(frozen=True)
class _StoredMatrix:
    """A dense or CSR matrix in the file."""

    source: Source
    key: str

    def __getitem__(self, rows: slice) -> Any:
        import h5py
        from anndata.io import sparse_dataset

        with translate_errors(self.source, "AnnData"), h5py.File(self.source.path, "r") as file:
            stored = file[self.key]
            return (stored if isinstance(stored, h5py.Dataset) else sparse_dataset(stored))[rows]


def read_h5ad(source: Source) -> list[Table]:
    """The genes of X, or of the layer that `sheet` names. The columns of `obs` are used only where named."""
    h5py = _import_h5py(source)
    anndata = import_extra("anndata", "anndata", source)
    # It warns of repeated names. Those of cells do not matter, and those of selected genes are an error later.
    with (
        translate_errors(source, "AnnData"),
        warnings.catch_warnings(action="ignore"),
        h5py.File(source.path, "r") as file,
    ):
        layer = _select_layer(source, list(file.get("layers", ())))
        key = "X" if layer is None else f"layers/{layer}"
        # A CSC matrix, and the layouts of old versions, cannot be read by rows.
        if key not in file or file[key].attrs.get("encoding-type") not in ("array", "csr_matrix"):
            annotated = anndata.read_h5ad(source.path)
            matrix = annotated.X if layer is None else annotated.layers[layer]
            return [build_anndata_table(annotated, matrix, str(source.path), source.condition)]
        annotated = AnnDataAxes(anndata.io.read_elem(file["obs"]), anndata.io.read_elem(file["var"]).index)
    stored = _StoredMatrix(replace(source, path=source.path.absolute()), key)
    table = build_anndata_table(annotated, stored, str(source.path), source.condition)
    return [replace(table, get_fingerprint=lambda: compute_file_fingerprint(stored.source.path))]


def _import_h5py(source: Source) -> ModuleType:
    try:
        import h5py
    except ImportError as error:
        major, minor = sys.version_info[:2]
        advice = "which is not installed. Install it with: pip install h5py"
        if (major, minor) > _LAST_PYTHON_WITH_H5PY:
            advice = f"which has no build for Python {major}.{minor}. Use Python 3.14, or save the data as Parquet."
        raise DataError(f"Reading {source.path} needs the package h5py, {advice}") from error
    return h5py


def _select_layer(source: Source, names: list[str]) -> str | None:
    if not source.sheets:
        return None
    layers = source.select_sheets(names, "layer")
    if len(layers) != 1:
        raise DataError(f"The layers of {source.path} hold the same cells. Name one with sheet (--sheet).")
    return layers[0]
