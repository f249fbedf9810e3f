"""Rows from JSON Lines, JSON and CSV files, read as a stream, each with its line number."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from etude.errors import InputError

Rows = Iterator[tuple[str, Any]]  # (origin, row)

MAX_ROW_CHARACTERS = 32_000_000
_TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it."
_HEADER_WITHIN = 30  # lines
_BLANK = re.compile(r"[\s\ufeff]*")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, UTF-16 or UTF-32, with any line endings."""
    try:
        with path.open("rb") as binary:
            encoding = json.detect_encoding(binary.read(4))
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


class _JsonStream:
    """One JSON value after another, holding no more of the file than the current one needs."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder()

    @property
    def origin(self) -> str:
        return f"{self._path}, line {self._line}"

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        if len(rest) > MAX_ROW_CHARACTERS:
            raise InputError(f"{self.origin}: {_TOO_LARGE}")
        more = self._file.read(min(max(1 << 20, len(rest)), MAX_ROW_CHARACTERS + 1 - len(rest)))
        if more:
            self._text, self._at = rest + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that is not blank; empty at the end."""
        while True:
            blank = _BLANK.match(self._text, self._at)
            self._advance(blank.end() if blank else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines, so a fault before the last line is not for want of text.
                if self._text.find("\n", error.pos) < 0 and self._read_more():
                    continue
                raise InputError(
                    f"{self.origin}: the row is not valid JSON "
                    f"({error.msg.removesuffix(' at')}). Fix or remove it."
                ) from error
            except RecursionError as error:
                raise InputError(f"{self.origin}: the row is nested too deeply.") from error
            except ValueError as error:
                raise InputError(f"{self.origin}: a number is too long. Quote it.") from error
            self._advance(end)
            return value


def read_json(path: Path) -> Rows:
    """An array of rows, or rows one after another, whichever the file's name suggests."""
    with open_text(path) as file:
        stream = _JsonStream(path, file)
        in_array = stream.skip("[")
        while (next_character := stream.peek()) and not (in_array and next_character == "]"):
            yield stream.origin, stream.value()
            stream.skip(",")
        if in_array and not (stream.skip("]") and not stream.peek()):
            raise InputError(
                f"{stream.origin}: expected one array of rows, closed by ']', or one "
                '{"column": …} object a line.'
            )


def read_csv(path: Path, known: Collection[str]) -> Rows:
    """The header is the early line, under any usual separator, that names most `known` columns."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path) as file:
        lines = _bounded_lines(path, file)
        opening = [*itertools.islice(lines, _HEADER_WITHIN)]
        if not any(line.strip() for line in opening):
            return
        skipped, separator = _find_header(path, opening, known)
        lines = itertools.chain(opening[skipped:], lines)
        reader = csv.reader(lines, delimiter=separator, strict=True)
        header: list[str] = []
        while True:
            origin = f"{path}, line {skipped + reader.line_num + 1}"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise InputError(f"{origin}: check the row's quotes ({error}).") from error
            if cells is None:
                return
            if not header:
                header = _read_header(origin, cells)
            elif any(cell.strip() for cell in cells) and [*map(str.strip, cells)] != header:
                yield origin, _read_row(origin, header, cells, separator)


def _bounded_lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path}, line {number}: {_TOO_LARGE}")
        yield line


def _find_header(path: Path, lines: list[str], known: Collection[str]) -> tuple[int, str]:
    def merit(candidate: tuple[int, str]) -> int:
        cells = lines[candidate[0]].split(candidate[1])
        return len({cell.strip().strip('"').strip().lower() for cell in cells}.intersection(known))

    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    best = max(itertools.product(range(len(lines)), separators), key=merit)
    if not merit(best):
        first = next(line.strip() for line in lines if line.strip())
        raise InputError(
            f"{path}: found no header with a prompt column; the file starts '{first[:120]}'. "
            "Name a column 'prompt', or set data.columns.prompt to its name."
        )
    # Where the header has a single known column, its separator is the one that splits it.
    number = best[0]
    return number, max(separators, key=lambda s: (merit((number, s)), s in lines[number]))


def _read_header(origin: str, cells: list[str]) -> list[str]:
    header = [cell.strip() for cell in cells]
    for name in filter(None, header):
        if header.count(name) > 1:
            raise InputError(f"{origin}: two columns are named '{name}'. Rename one.")
    return header


def _read_row(origin: str, header: list[str], cells: list[str], separator: str) -> dict[str, str]:
    named = max(number for number, name in enumerate(header, 1) if name)
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        raise InputError(
            f"{origin}: the row has {len(cells)} cells, but the header has {named}. "
            f"Put quotes around text that contains {separator!r} or a line break."
        )
    row = {name: cell for name, cell in zip(header, cells, strict=False) if name}
    for name, cell in row.items() if separator == ";" else ():
        if name.lower().endswith("answer") and re.fullmatch(r"\s*-?[\d.]+,\d+\s*", cell):
            raise InputError(
                f"{origin}: the comma in the answer '{cell}' may mark decimals or thousands. "
                "Write the number with a decimal point and no separators."
            )
    return row
