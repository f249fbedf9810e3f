"""What data sets call their columns, roles and labels."""

from etude.system.files import tables_beside

_NAMES = tables_beside(__file__)
USUAL_COLUMNS: dict[str, list[str]] = _NAMES["columns"]
PAIRS: list[list[str]] = _NAMES["pairs"]
ROLES: dict[str, str] = {name: role for role, names in _NAMES["roles"].items() for name in names}
IS_GOOD = {name: label == "good" for label, names in _NAMES["labels"].items() for name in names}
