"""The rows of JSON and JSON Lines files."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etude.errors import InputError
from etude.system.files import open_text

Rows = Iterator[tuple[str, Any]]  # (origin, row)

MAX_ROW_CHARACTERS = 32_000_000
TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it."
_BETWEEN_ROWS = re.compile(r"[\s\ufeff,]*")


class _Written(float):
    """A number that prints as its file has it, such as 1.50."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _number(text: str) -> float:
    return plain if repr(plain := float(text)) == text else _Written(text)


def read_json(path: Path) -> Rows:
    """An array of rows, or rows one after another, holding only what the current one needs."""
    decode = json.JSONDecoder(parse_float=_number).raw_decode
    text, at, end, line = "", 0, 0, 1
    in_array = False
    with open_text(path) as file:
        while True:
            end = gap.end() if (gap := _BETWEEN_ROWS.match(text, end)) else end
            at, line = end, line + text.count("\n", at, end)
            origin = f"{path}, line {line}"
            if text.startswith("]" if in_array else "[", at):
                in_array, end = not in_array, at + 1
                continue
            try:
                row, end = decode(text, at)
            except json.JSONDecodeError as error:
                if (held := len(text) - at) > MAX_ROW_CHARACTERS:
                    raise InputError(f"{origin}: {TOO_LARGE}") from error
                size = min(max(1 << 20, held), MAX_ROW_CHARACTERS + 1 - held)
                # No token spans lines, so a fault before the last line is not for want of text.
                if text.find("\n", error.pos) < 0 and (more := file.read(size)):
                    text, at, end = text[at:] + more, 0, 0
                    continue
                if not held:
                    break
                raise InputError(
                    f"{origin}: the row is not valid JSON "
                    f"({error.msg.removesuffix(' at')}). Fix or remove it."
                ) from error
            except (RecursionError, ValueError) as error:
                problem = "is nested too deeply, or has a number so long that it needs quotes"
                raise InputError(f"{origin}: the row {problem}.") from error
            if line == 1 and not in_array and _is_by_column(row):
                raise InputError(f'{path} holds columns, not rows. Save it with orient="records".')
            yield origin, row
    if in_array:
        raise InputError(f"{origin}: the array of rows is not closed by ']'. Is the file whole?")


def _is_by_column(row: Any) -> bool:
    """As pandas' `to_json` writes by default: each column maps row numbers to cells."""
    columns = row.values() if isinstance(row, dict) and row else [None]
    return all(isinstance(cells, dict) and "".join(cells).isdecimal() for cells in columns)
