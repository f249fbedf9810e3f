"""An episode's own state of the global random generators, which many games seed and draw from."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from etude.engine.decode.draw import Sampling
from etude.episode import Task


def seed_of(task: Task, sampling: Sampling) -> int:
    """A group's: the row's own, or one for its place. Every run validates on the same seeds."""
    if str(own := task.columns.get("seed")).isdecimal():
        return int(str(own))
    key = sampling.stream, task.position
    seeds = np.random.SeedSequence(0 if sampling.stream else sampling.seed, spawn_key=key)
    return int(seeds.generate_state(1)[0] >> 1)


def _state() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def global_state() -> bytes:
    return pickle.dumps(_state())


def _restore(state: tuple[Any, Any]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])


class Dice:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._own: tuple[Any, Any] | None = None
        self.used = False

    @contextmanager
    def in_hand(self) -> Iterator[None]:
        """No other episode's may be in hand meanwhile."""
        outer = _state()
        if self._own:
            _restore(self._own)
        else:
            # Not the seed itself, or a game that seeds them with it would seem to leave them alone.
            random.seed(f"episode {self._seed}")
            np.random.seed(random.getrandbits(32))
        before = global_state()
        try:
            yield
        finally:
            self._own = _state()
            self.used |= pickle.dumps(self._own) != before
            _restore(outer)
