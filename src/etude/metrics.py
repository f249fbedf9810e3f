"""Metrics as (sum, count) pairs, so that micro-batches and ranks add up exactly."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

# etude's own names, which no reward may take even in a step or a method that lacks them.
_OWN = re.compile(
    r"""(eval|time|updates|critic|teacher_kl|teacher_logprob_gap)/.*|pass@\d+|sources/.+/reward
    |env/(turns|calls|failed_calls|timeouts|crashes|forks)
    |step|step_time|epoch|learning_rate|peak_memory|grad_norm|entropy|explained_variance
    |loss(/(policy|value|entropy|nll|sdpo))?|score|reward(_std)?|frac_reward_zero_std
    |(approx_|teacher_)?kl|kl_(penalty|coef|per_sequence)|teacher_(ungraded|logprob_gap)
    |(completions|thinking)/mean_length|completions/clipped_ratio|thinking/closed_ratio
    |clip_ratio/((region|low|high)_mean|value)|groups/resampled|dpo/(dropped_ties|score_margin)
    |rewards/(chosen|rejected|margins|accuracies)
    |sdpo/(active|shortened|attempts|solved|demonstration|feedback|context|hindsight)
    |sampling/(staleness|sync_difference|(sampling_logp_difference|importance_sampling_ratio)/mean)
    """,
    re.VERBOSE,
)


class Metrics:
    def __init__(self) -> None:
        self._pairs: dict[str, tuple[float, float]] = {}
        self._guests: dict[tuple[str, ...], list[float]] = {}
        self.reserved: set[str] = set()  # more names that no guest may take

    def add(self, name: str, total: float, count: float = 1) -> None:
        """Add to a mean. A name whose count stays 0 is reported as a plain sum."""
        old_total, old_count = self._pairs.get(name, (0.0, 0.0))
        self._pairs[name] = (old_total + total, old_count + count)

    def tally(self, name: str, amount: float) -> None:
        """Add to a plain sum."""
        self.add(name, amount, 0)

    def add_guest(self, names: Sequence[str], value: float) -> None:
        """Add to a mean of a reward's, under the first of these names that the run does not use.

        That is settled last, as a method may log its own later in the step.
        """
        self._guests.setdefault((*names,), []).append(value)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.tally(f"time/{phase}", time.perf_counter() - start)

    def values(self) -> dict[str, float]:
        taken, guests = self.reserved | self._pairs.keys(), Metrics()
        for names, values in self._guests.items():
            free = (name for name in names if not (name in taken or _OWN.fullmatch(name)))
            guests.add(next(free, names[-1]), sum(values), len(values))
        pairs = guests._pairs | self._pairs
        return {name: total / (count or 1) for name, (total, count) in pairs.items()}

    def absorb(self, other: "Metrics") -> None:
        for name, pair in other._pairs.items():
            self.add(name, *pair)
        for names, values in other._guests.items():
            self._guests.setdefault(names, []).extend(values)
        self.reserved |= other.reserved

    @classmethod
    def merged(cls, ranks: Iterable["Metrics"]) -> "Metrics":
        """The sum of several ranks' metrics, whatever keys each has."""
        result = cls()
        for rank in ranks:
            result.absorb(rank)
        return result
