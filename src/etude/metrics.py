"""Metrics as (sum, count) pairs, so that micro-batches and ranks add up exactly."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Metrics:
    def __init__(self) -> None:
        self._pairs: dict[str, tuple[float, float]] = {}

    def add(self, name: str, total: float, count: float = 1) -> None:
        """Add to a mean. A name whose count stays 0 is reported as a plain sum."""
        old_total, old_count = self._pairs.get(name, (0.0, 0.0))
        self._pairs[name] = (old_total + total, old_count + count)

    def tally(self, name: str, amount: float) -> None:
        """Add to a plain sum."""
        self.add(name, amount, 0)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.tally(f"time/{phase}", time.perf_counter() - start)

    def values(self) -> dict[str, float]:
        return {name: total / (count or 1) for name, (total, count) in self._pairs.items()}

    def absorb(self, other: "Metrics") -> None:
        for name, pair in other._pairs.items():
            self.add(name, *pair)

    @classmethod
    def merged(cls, ranks: Iterable["Metrics"]) -> "Metrics":
        """The sum of several ranks' metrics, whatever keys each has."""
        result = cls()
        for rank in ranks:
            result.absorb(rank)
        return result
