"""What etude calls the settings of TRL and verl, for the message that refuses one of theirs."""

from collections.abc import Collection
from functools import cache

from etude.system.files import tables_beside

_tables = cache(lambda: tables_beside(__file__))  # read only once there is a mistake


def advice_for(key: str, known: Collection[str]) -> str | None:
    """`known` are the keys that could stand there; a method's name stands for its whole table."""
    tables = _tables()

    def match(names: list[str]) -> int:
        return max((len(name) for name in names if f".{key}".endswith(f".{name}")), default=0)

    for entry in tables["needless"]:
        if match(entry["names"]):
            return f"etude does not need it. {entry['why']}"
    best = max(map(match, tables["names"].values()))
    found = [ours for ours, names in tables["names"].items() if best and match(names) == best]
    if found := [ours for ours in found if ours in known or ours.partition(".")[0] in known]:
        choose = ", whichever is meant" * (len(found) > 1)
        return f"In etude that is {' or '.join(map(repr, found))}{choose}."
    return None
