"""The endless, seeded order of tasks. Its whole state is one number."""

import numpy as np

from etude.data.tasks import TaskSet
from etude.episode import Task


class TaskStream:
    def __init__(self, tasks: TaskSet, seed: int, shuffle: bool = True) -> None:
        self.position = 0
        self._tasks, self._seed, self._shuffle = tasks, seed, shuffle
        self._order = (-1, np.empty(0, dtype=np.int64))  # an epoch and its permutation

    @property
    def epoch(self) -> float:
        return self.position / len(self._tasks)

    def take(self, count: int) -> list[Task]:
        positions = range(self.position, self.position + count)
        self.position += count
        return [self._tasks.task(self._number(position), position) for position in positions]

    def _number(self, position: int) -> int:
        epoch, number = divmod(position, len(self._tasks))
        if not self._shuffle:
            return number
        if self._order[0] != epoch:
            generator = np.random.default_rng([self._seed, epoch])
            self._order = (epoch, generator.permutation(len(self._tasks)))
        return int(self._order[1][number])
