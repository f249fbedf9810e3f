"""Rows that went through Arrow (Parquet, `datasets` or a frame), as they were before it."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from etude.data.read.messages import decoded
from etude.errors import explained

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
        return float(str(narrow(value)))
    if isinstance(value, list):
        inner = getattr(kind, "value_type", None)
        return [_restored(item, inner, chat or _is_chat(item)) for item in value]
    if not isinstance(value, dict):
        return _from_numpy(value)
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


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.floating):
        return float(str(value))  # the shortest digits, so that a float32 0.1 stays 0.1
    return value.item() if isinstance(value, np.integer | np.bool_) else value


def _rows(rows: Iterable[Any], schema: Any) -> Iterator[Any]:
    kinds = {field.name: field.type for field in schema or ()}
    return ({key: _restored(v, kinds.get(key)) for key, v in row.items()} for row in rows)


def _batch_rows(batches: Iterable[Any]) -> Iterator[Any]:
    return (row for batch in batches for row in _rows(batch.to_pylist(), batch.schema))


def parquet_rows(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    with explained(f"{path} is not a whole Parquet file.", (pyarrow.ArrowException, OSError)):
        yield from _batch_rows(pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=512))


def object_rows(name: str, rows: Any) -> Iterator[Any]:
    """The rows of a pandas, Polars or Arrow table, of a `datasets` object, or of a list."""
    if hasattr(rows, "__arrow_c_stream__"):
        import pyarrow

        fix = f"{name}: give each column one name and one type, or pass a list of rows."
        with explained(fix, (pyarrow.ArrowException, ValueError)):
            return _batch_rows(pyarrow.table(rows).to_batches(512))
    if hasattr(rows, "features") and hasattr(rows, "with_format"):
        return _rows(rows, rows.features and rows.features.arrow_schema)
    return (
        {key: _from_numpy(v) for key, v in row.items()} if isinstance(row, Mapping) else row
        for row in rows
    )
