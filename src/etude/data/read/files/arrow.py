"""Rows that went through Arrow (Parquet, `datasets` or a frame), as they were before it."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from etude.data.read.messages import decoded
from etude.errors import explained

log = logging.getLogger(__name__)

_NARROW = {"float": np.float32, "halffloat": np.float16}
# Fields that mark a message, a tool or a call, which a chat template will read.
_CHAT = {"role", "from", "function", "parameters", "input_schema", "arguments"}


class _Struct(dict[str, Any]):
    """A struct without its null fields. To a reward that asks for one, it is still None."""

    fields: tuple[str, ...] = ()

    def __missing__(self, key: str) -> None:
        if key not in self.fields:
            raise KeyError(key)

    def __bool__(self) -> bool:
        return bool(self.fields or len(self))


def _restored(value: Any, kind: Any, chat: bool = False) -> Any:
    """Arrow gives each struct the fields of all the others, as nulls. `kind` may be unknown."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return decoded(value)  # its nulls are real
    if isinstance(value, float) and (narrow := _NARROW.get(str(kind))):
        value = narrow(value)
    if isinstance(value, np.floating):
        value = float(str(value))  # the shortest digits, so that a float32 0.1 stays 0.1
    if chat and isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)  # an argument of 1 becomes 1.0 once another call has 2.5
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map comes as pairs
        return {key: _restored(item, kind.item_type) for key, item in value}
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.kind in "OU"):
        inner = getattr(kind, "value_type", None)
        return [_restored(item, inner, chat or _is_chat(item)) for item in value]
    if not isinstance(value, dict):
        return value.item() if isinstance(value, np.integer | np.bool_ | np.str_) else value
    kinds = {field.name: field.type for field in kind} if hasattr(kind, "get_field_index") else {}
    within = chat or _is_chat(value)
    kept = {k: _restored(v, kinds.get(k), within) for k, v in value.items() if v is not None}
    if chat or len(kept) == len(value):  # templates ask whether a field is defined
        return kept
    struct = _Struct(kept)
    struct.fields = tuple(value)
    return struct


def _is_chat(value: Any) -> bool:
    return isinstance(value, dict) and not _CHAT.isdisjoint(value)


def _rows(name: str, rows: Iterable[Any], schema: Any) -> Iterator[Any]:
    kinds = {field.name: field.type for field in schema or ()}
    about = json.loads(((schema and schema.metadata) or {}).get(b"huggingface", "{}"))
    for column, feature in about.get("info", {}).get("features", {}).items():
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and column in kinds:
            log.warning("%s: '%s' is read as its classes' numbers, not their names.", name, column)
    return ({key: _restored(v, kinds.get(key)) for key, v in row.items()} for row in rows)


def _unbatched(batches: Iterable[Any]) -> Iterator[Any]:
    return (row for batch in batches for row in batch.to_pylist())


def parquet_rows(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    with explained(f"{path} is not a whole Parquet file.", (pyarrow.ArrowException, OSError)):
        file = pyarrow.parquet.ParquetFile(path)
        yield from _rows(str(path), _unbatched(file.iter_batches(512)), file.schema_arrow)


def object_rows(name: str, rows: Any, *, undecoded: bool = False) -> Iterator[Any]:
    """The rows of a pandas, Polars or Arrow table, of a `datasets` object, or of a list."""
    if hasattr(rows, "__arrow_c_stream__"):
        import pyarrow

        fix = f"{name}: give each column one name and one type, or pass a list of rows."
        with explained(fix, (pyarrow.ArrowException, ValueError, OverflowError)):
            table = pyarrow.table(rows)
        return _rows(name, _unbatched(table.to_batches(512)), table.schema)
    if hasattr(rows, "features") and hasattr(rows, "with_format"):
        form = getattr(rows, "format", {})
        schema = rows.features and rows.features.arrow_schema
        if form.get("type") != "custom":  # numpy's and torch's would round doubles to float32
            shown = {key: form[key] for key in form.keys() & {"columns", "output_all_columns"}}
            rows = rows.with_format("arrow" if undecoded else None, **shown)
            rows = _unbatched(rows.iter(64)) if undecoded else rows
        return _rows(name, rows, schema)
    return (_from_numpy(row) if isinstance(row, Mapping) else row for row in rows)


def _from_numpy(row: Mapping[Any, Any]) -> dict[Any, Any]:
    """Only numpy's values, such as a frame's records have, may have been through Arrow."""
    kinds = np.ndarray | np.generic
    return {key: _restored(v, None) if isinstance(v, kinds) else v for key, v in row.items()}
