"""Find the rows that no reward can score, and the rewards that can score no row."""

from collections.abc import Collection, Mapping

from etude.episode import Task
from etude.errors import InputError, did_you_mean
from etude.rewards.reward import Reward


def readers(rewards: Mapping[str, Reward]) -> dict[str, Collection[str]]:
    """The columns that each reward reads, under the name that a note gives it."""
    return {f"the reward {name}": reward.columns_read() for name, reward in rewards.items()}


class Coverage:
    def __init__(self, rewards: Mapping[str, Reward], *, strict: bool) -> None:
        """With `strict`, every row needs a verdict, as it would otherwise teach form alone."""
        self._rewards, self._strict = rewards, strict
        self._unused: dict[str, str] = {}  # for each reward that no row has suited, the first fault
        self._used: set[str] = set()
        self._sources: set[str | None] = set()
        judging = {name for name, reward in rewards.items() if not reward.shaping}
        self._judging = judging or {*rewards}

    def see(self, task: Task) -> tuple[str, ...]:
        """Returns the rewards that can score it."""
        self._sources.add(task.source)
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

    def conclude(self) -> None:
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
