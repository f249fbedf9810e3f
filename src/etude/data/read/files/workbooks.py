"""The sheets of an Excel workbook, with each cell as text, as in a CSV file."""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from typing import Any

from etude.data.read.files.tables import HEADER_WITHIN, Record, find_header, rows_under
from etude.data.read.files.textfiles import Rows
from etude.errors import InputError, explained

log = logging.getLogger(__name__)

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

    with (  # openpyxl gives either the formulas or their saved values
        closing(load_workbook(path, read_only=True, data_only=True)) as values,
        closing(load_workbook(path, read_only=True)) as formulas,
    ):
        for sheets in zip(values.worksheets, formulas.worksheets, strict=True):
            for sheet in sheets:
                sheet.reset_dimensions()  # some programs state too small a size
            if sheet.sheet_state == "visible":
                rows = [[*map(_text, *pair)] for pair in zip(*sheets, strict=True)]
                width = max(map(len, rows), default=0)
                padded = enumerate((row + [""] * (width - len(row)) for row in rows), 1)
                yield sheet.title, [(line, row) for line, row in padded if "".join(row).strip()]


def _text(cell: Any, formula: Any) -> str:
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
