"""Lists and objects as pandas writes them into a cell: in Python's notation, or in numpy's."""

import ast
import re
from contextlib import suppress
from typing import Any
from warnings import catch_warnings

_START = re.compile(r"""\s*[\[{][\s\[{]*['"]""")
# Strings are matched whole, so that nothing inside one is changed.
_PIECE = re.compile(
    r"""(?P<end>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|[\]}])(?P<gap>\s+(?=['"\[{]))?"""
    r"|(?P<nan>\bnan\b)|\b(?:array|np\.\w+)(?=\()|,\s*dtype=[^)]*"
)


def _in_python(piece: re.Match[str]) -> str:
    """numpy puts no commas between items, and Python would join two such strings into one."""
    return "None" if piece["nan"] else (piece["end"] or "") + "," * bool(piece["gap"])


def python_literal(text: str) -> Any:
    """The list or dict that a text spells, or else the text."""
    if _START.match(text):
        faults = ValueError, TypeError, SyntaxError, RecursionError, MemoryError
        with suppress(*faults), catch_warnings(action="ignore"):
            value = ast.literal_eval(_PIECE.sub(_in_python, text.strip()))
            if isinstance(value, list | dict):
                return value
    return text
