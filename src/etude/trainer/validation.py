"""Play and score held-out rows as training would: for a run's validation, and for `etude eval`."""

import copy
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from etude.data.tasks import TaskSet
from etude.engine import ranks
from etude.episode import Group, Task, flatten
from etude.errors import InputError, TrainingError, first_line
from etude.methods.method import Method
from etude.methods.state import RunState
from etude.metrics import Metrics

log = logging.getLogger(__name__)

_EPISODES = 512  # held at once, on each rank


def validate(run: RunState, tasks: TaskSet, method: Method | None = None) -> Iterator[list[Group]]:
    """Yields this rank's scored groups, a batch at a time, and adds to `run.metrics`.

    A collective, so every rank must run it to its end.
    """
    size = max(1, _EPISODES // run.settings.eval.samples) * ranks.world_size()
    for start in range(0, len(tasks), size):
        numbers = ranks.share(range(start, min(start + size, len(tasks))))
        some = [tasks.task(n, position=n) for n in numbers]
        groups = _collected(method, some) if method and method.samples else None
        if groups is None:
            with run.validation():
                groups = run.sample(some) if run.rewards or (method and method.samples) else []
            run.score(groups)
        if method:
            method.validate(some, groups)
        run.describe(groups, sampled=True)
        yield groups


def _collected(method: Method, tasks: Sequence[Task]) -> list[Group] | None:
    """What the method's `collect` makes of the tasks; None if it cannot take them.

    What it sampled and then passed over counts too, or keeping the best would flatter the model.
    """
    run, metrics = method.run, method.run.metrics
    run.metrics = Metrics()
    try:
        with run.validation() as rounds, _unchanged(method):
            returned = {*flatten(method.collect(tasks))}
        metrics.absorb(run.metrics)
    except (InputError, TrainingError):
        raise
    except Exception as error:
        if type(method).collect.__module__.startswith("etude."):
            raise
        log.warning(
            "Warning: %s.collect failed on the validation rows, which are sampled without it. It "
            "must allow for groups of eval.samples, or check run.validating. (%s)",
            type(method).__name__, first_line(error),
        )  # fmt: skip
        return None
    finally:
        run.metrics = metrics

    # Earlier rounds that it returns nothing of only led up to the others.
    counted = [played for played in rounds if returned & {*played}] or rounds[-1:]
    given = {(task.origin, task.position) for task in tasks}
    by_task: dict[tuple[str, int], Group] = {}
    for episode in dict.fromkeys(flatten(counted)):
        key = episode.task.origin, episode.task.position
        if key in given or not episode.task.origin:  # not one that it took from the training rows
            by_task.setdefault(key, []).append(episode)
    unscored = [[e for e in g if e.reward is None and not e.scores] for g in by_task.values()]
    run.score([*filter(None, unscored)])
    return [*by_task.values()]


@contextmanager
def _unchanged(method: Method) -> Iterator[None]:
    """So that what it keeps, such as episodes to replay, never holds a validation row."""
    attributes = vars(method)
    before = dict(attributes)
    attributes |= _copied(before)
    try:
        yield
    finally:
        attributes.clear()
        attributes |= before


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = _copied(item)
        return copied
    return copy.copy(value) if isinstance(value, list | set | deque) else value
