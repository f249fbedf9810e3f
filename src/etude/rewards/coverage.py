"""Find the rows that no reward can score, and the rewards that can score no row."""

from typing import Literal

from etude.data.tasks import TaskSet
from etude.episode import Task
from etude.errors import InputError, did_you_mean
from etude.rewards.weighted import Rewards


class Coverage:
    def __init__(self, rewards: Rewards, rows: Literal["all", "some", "none"] = "all") -> None:
        """`rows` are those that need a verdict. One without would teach form alone."""
        self.rewards, self._strict = rewards, rows == "all"
        self._rewards = {} if rows == "none" else rewards.by_name
        self._columns: dict[str, None] = {}
        self._unused: dict[str, str] = {}  # for each reward that no row has suited, the first fault
        self._used: set[str] = set()
        self._sources: set[str | None] = set()
        judging = {name for name, reward in self._rewards.items() if not reward.shaping}
        self._judging = judging or {*self._rewards}

    def see(self, task: Task) -> tuple[str, ...]:
        """Returns the rewards that can score it."""
        self._sources.add(task.source)
        self._columns |= dict.fromkeys(task.columns)
        faults, suited = [], []
        for name, reward in self._rewards.items():
            if not reward.covers(task):
                continue
            try:
                if not (fault := reward.lacks(task)):
                    reward.check_task(task)
            except InputError as error:
                raise InputError(f"{task.origin}: {error}") from error
            if fault:
                self._unused.setdefault(name, fault := f"{task.origin}: {fault}")
            else:
                suited.append(name)
            if name in self._judging:
                faults.append(fault)
        if self._strict and self._judging and all(faults):
            raise InputError(faults[0] if faults else self._left_out(task))
        self._used.update(suited)
        return tuple(suited)

    def _left_out(self, task: Task) -> str:
        listed = {source for name in self._judging for source in self._rewards[name].sources or ()}
        found = f"the source '{task.source}'" if task.source else "no 'data_source'"
        return (
            f"{task.origin}: the row has {found}, and the rewards that could judge it list only "
            f"{', '.join(sorted(listed))} in their sources. Give every source a reward."
        )

    def conclude(self, *sets: TaskSet) -> None:
        """Each of `sets`, or else the rows that it saw, must have the columns that rewards take."""
        for name, reward in self._rewards.items():
            for source in sorted({*(reward.sources or ())} - self._sources):
                advice = did_you_mean(source, filter(None, self._sources))
                raise InputError(
                    f"rewards.{name}.sources: no row has the source '{source}'. "
                    + (advice or "Give the rows a 'data_source'.")
                )
        for name, fault in self._unused.items():
            if name not in self._used:
                raise InputError(fault)
        for columns in [tasks.columns for tasks in sets] or [self._columns]:
            self.rewards.check(columns)
