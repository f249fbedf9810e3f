"""Text files, compressed or not, and the rows of those that hold JSON."""

import io
import json
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from etude.errors import InputError, first_line

Rows = Iterator[tuple[str, Any]]  # (origin, row)

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
MAX_ROW_CHARACTERS = 32_000_000
TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it."
_BETWEEN_ROWS = re.compile(r"[\s\ufeff,]*")


def format_of(path: Path) -> str:
    """The suffix that says what a file holds: `.csv` for `a.CSV.gz`."""
    return Path(path.stem if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def _open_bytes(path: Path) -> Any:
    if not (compression := COMPRESSIONS.get(path.suffix.lower())):
        return path.open("rb")
    import pyarrow

    return lzma.open(path) if compression == "xz" else pyarrow.input_stream(path, compression)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, UTF-16 or UTF-32, with any line endings."""
    try:
        with _open_bytes(path) as binary:
            encoding = json.detect_encoding(binary.read(4))
        with io.TextIOWrapper(_open_bytes(path), encoding) as file:
            yield file
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    except (OSError, EOFError, lzma.LZMAError) as error:
        damaged = f"it is not a whole {path.suffix} file ({first_line(error)})"
        reason = getattr(error, "strerror", None) or damaged
        raise InputError(f"Cannot read {path}: {reason}.") from error


class _Written(float):
    """A number that prints as its file has it, such as 1.50."""

    text: str

    def __str__(self) -> str:
        return self.text


def _number(text: str) -> float:
    if repr(plain := float(text)) == text:
        return plain
    number = _Written(text)
    number.text = text
    return number


def read_json(path: Path) -> Rows:
    """An array of rows, or rows one after another, holding only what the current one needs."""
    decode = json.JSONDecoder(parse_float=_number).raw_decode
    text, at, end, line = "", 0, 0, 1
    shape = ""  # the file's outer brackets so far, with a "." for rows outside them
    with open_text(path) as file:
        while True:
            end = gap.end() if (gap := _BETWEEN_ROWS.match(text, end)) else end
            at, line = end, line + text.count("\n", at, end)
            origin = f"{path}, line {line}"
            if at < len(text) and shape + text[at] in ("[", "[]"):
                shape, end = shape + text[at], at + 1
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
            except RecursionError as error:
                raise InputError(f"{origin}: the row is nested too deeply.") from error
            except ValueError as error:
                raise InputError(f"{origin}: a number is too long. Quote it.") from error
            if not shape and _is_by_column(row):
                raise InputError(f'{path} holds columns, not rows. Save it with orient="records".')
            if (shape := "." + shape if shape in ("", "[]") else shape) == ".[]":
                break
            yield origin, row
    if shape in ("[", ".[]"):
        raise InputError(
            f"{origin}: expected one array of rows, closed by ']', or one "
            '{"column": …} object a line.'
        )


def _is_by_column(row: Any) -> bool:
    """As pandas' `to_json` writes by default: each column maps row numbers to cells."""
    columns = row.values() if isinstance(row, dict) and row else [None]
    return all(isinstance(cells, dict) and "".join(cells).isdecimal() for cells in columns)
