"""JSON files that state their format, so that an older etude refuses them and misreads none."""

import json
from pathlib import Path
from typing import Any

from etude.errors import InputError
from etude.system import atomic

DAMAGED = (ValueError, LookupError, TypeError)  # what reading a record, or a field of one, raises


def other_format(where: Path, found: Any, known: int) -> InputError:
    return InputError(f"{where} has format {found}, but this etude reads {known}. Upgrade it.")


def read_record(file: Path, latest: int) -> dict[str, Any]:
    record: dict[str, Any] = json.loads(file.read_bytes())
    if record["format"] > latest:
        raise other_format(file, record["format"], latest)
    return record


def write_record(file: Path, version: int, /, **fields: Any) -> None:
    atomic.write_text(file, json.dumps({"format": version, **fields}, indent=1))
