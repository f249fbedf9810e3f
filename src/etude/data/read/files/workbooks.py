"""The sheets of an Excel workbook, with each cell as text, as in a CSV file."""

import logging
import re
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from typing import Any

from etude.data.read.files.tables import HEADER_WITHIN, Record, find_header, rows_under
from etude.data.read.files.textfiles import Rows
from etude.errors import InputError, explained

log = logging.getLogger(__name__)

MAX_UNPACKED = 500_000_000  # bytes
MAX_CELLS, MAX_CHARACTERS = 10_000_000, 500_000_000  # of a sheet, whose cells may share their text
_MAX_RATIO, _ANY_RATIO_UNDER = 100, 5_000_000
_BROKEN = "\0"  # marks a cell without a value, as no cell's text can hold it


def read_sheets(path: Path, known: Collection[str], in_folder: bool) -> dict[str, Rows]:
    """The visible sheets that have a header, by name."""
    with explained(f"{path} is not a whole Excel workbook."):
        tables = {title: records for title, records in _tables(path) if records}
    sheets = {}
    for title, records in tables.items():
        name = f"{path}, sheet {title}"
        try:
            header = find_header(name, {"": records[:HEADER_WITHIN]}, known)
        except InputError as error:
            if len(tables) == 1 and not in_folder:
                raise
            log.warning("Skipped %s", error)
            continue
        below = (record for record in records if record[0] > header.line)
        sheets[title] = _whole(rows_under(header, below, f"{name}, row"))
    return sheets


def _tables(path: Path) -> Iterator[tuple[str, list[Record]]]:
    from openpyxl import load_workbook

    with zipfile.ZipFile(path) as archive:  # which reads no more of a file than its stated size
        size = sum(file.file_size for file in archive.infolist())
    if size > min(MAX_UNPACKED, max(_ANY_RATIO_UNDER, _MAX_RATIO * path.stat().st_size)):
        raise InputError(
            f"{path} unpacks to {size / 1e6:,.0f} MB. The limit is {_MAX_RATIO} times a workbook's "
            f"size, and {MAX_UNPACKED // 10**6} MB. Save its rows as CSV."
        )
    with (  # openpyxl gives either the formulas or their saved values
        closing(load_workbook(path, read_only=True, data_only=True)) as values,
        closing(load_workbook(path, read_only=True)) as formulas,
    ):
        for sheets in zip(values.worksheets, formulas.worksheets, strict=True):
            for sheet in sheets:
                sheet.reset_dimensions()  # some programs state too small a size
            if sheet.sheet_state == "visible":
                yield sheet.title, _records(f"{path}, sheet {sheet.title}", *sheets)


def _records(name: str, values: Any, formulas: Any) -> list[Record]:
    """The rows that are not blank, all as wide as the widest."""
    rows, width, cells, characters = list[Record](), 0, 0, 0
    for line, (saved, written) in enumerate(zip(values, formulas, strict=True), 1):
        row = [*map(_text, saved, written)]
        width, cells = max(width, len(row)), cells + max(1, len(written))
        characters += sum(map(len, row))
        if max(cells, width * len(rows)) > MAX_CELLS or characters > MAX_CHARACTERS:
            raise InputError(
                f"{name} is over the limit of {MAX_CELLS:,} cells, empty ones included, or "
                f"{MAX_CHARACTERS:,} characters. Save its rows as CSV."
            )
        if any(map(str.strip, row)):
            rows.append((line, row))
    return [(line, row + [""] * (width - len(row))) for line, row in rows]


def _text(cell: Any, formula: Any) -> str:
    if formula.value is None:
        return ""
    value = cell.value
    unsaved = value is None and (cell.data_type, formula.data_type) == ("n", "f")
    if unsaved or cell.data_type == "e":
        return _BROKEN + str(value or formula.value)
    if value is None or isinstance(value, str):
        return re.sub("(?:_x000D_|\r)\n?", "\n", value or "")
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, int | float):
        return str(value).removesuffix(" 00:00:00")  # a date, a time or both
    # To Excel's 15 digits, with the zeros and the percent sign that the cell shows; never rounded.
    style = re.sub(r'".*?"|\\.|;.*', "", cell.number_format)
    percent = "%" in style
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}").scaleb(2 * percent)
    shown = len(zeros[1]) if (zeros := re.search(r"\.(0+)(?!0*E)", style)) else 0
    return f"{number:.{max(shown, -int(number.as_tuple().exponent))}f}" + "%" * percent


def _whole(rows: Rows) -> Rows:
    for origin, row in rows:
        for name, cell in row.items():
            if cell.startswith(_BROKEN):
                raise InputError(
                    f"{origin}: '{name}' is an error, or a formula with no saved value "
                    f"({cell[1:]:.40}). Mend it in a spreadsheet program, and save the file."
                )
        yield origin, row
