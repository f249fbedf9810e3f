"""The built-in methods, rewards and environments: names, so that no config needs torch."""

import pkgutil
from typing import Any, NamedTuple

from etude.system.files import tables_beside


class BuiltIn(NamedTuple):
    place: str
    table: str | None = None  # its `Settings`, if it has options and its own module imports torch

    def load(self) -> Any:
        return pkgutil.resolve_name(f"etude.{self.place}")

    def options(self) -> Any:
        return pkgutil.resolve_name(f"etude.{self.table}") if self.table else self.load().Settings


_LISTS = {
    kind: {name: BuiltIn(*places) for name, places in table.items()}
    for kind, table in tables_beside(__file__).items()
}
METHODS, REWARDS = _LISTS["methods"], _LISTS["rewards"]
ENVIRONMENTS = {key: _LISTS[key] for key in ("factory", "gym")}
