"""Which changes of the settings keep a run, or a file of replies, from being continued."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from etude.config.section import leaves
from etude.config.variables import same_secret
from etude.errors import InputError
from etude.runs.fingerprints import locates_rows, respelt

Change = tuple[str, Any, Any]  # a dotted key, its old value and its new one
_UNSET = "unset"


def changes(old: Any, new: Any, prefix: str = "") -> Iterator[Change]:
    """Compare two sets of settings as they are stored. A new secret key is no change."""
    before, after = dict(leaves(old, prefix)), dict(leaves(new, prefix))
    for key in before | after:
        pair = before.get(key, _UNSET), after.get(key, _UNSET)
        if pair[0] != pair[1] and not same_secret(*pair):
            yield key, *pair


def real_changes(
    found: Iterable[Change], before: Mapping[str, str], now: Mapping[str, str], *, rows: bool
) -> list[Change]:
    """Leave out paths that are spelt otherwise, and files that have only moved.

    `before` and `now` hold the settings' fingerprints. With `rows`, this returns the changes in
    where the rows are read from, which matter only if the rows differ, and otherwise the rest.
    """

    def counts(key: str, old: Any, new: Any) -> bool:
        moved = key in before and before[key] == now.get(key)
        renamed = key.endswith(".path") and _UNSET in (old, new)  # a data set in a mix
        return (locates_rows(key) and not renamed) == rows and not (moved or respelt(key, old, new))

    return [change for change in found if counts(*change)]


def refuse(problem: str, found: Sequence[Change]) -> None:
    """Raise an InputError that lists the changes, if there are any."""
    if found:
        listed = [f"{key} was {old!r:.80}, now {new!r:.80}" for key, old, new in found[:8]]
        raise InputError("\n  ".join([f"out: {problem}. Choose another out.", *listed]))
