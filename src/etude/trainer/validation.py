"""Sample and score held-out rows: for the loop's validation, and for `etude eval`."""

from collections.abc import Iterator

from etude.data.tasks import TaskSet
from etude.engine import ranks
from etude.engine.decode.draw import Sampling
from etude.episode import Group
from etude.methods.method import Method
from etude.methods.state import RunState

_EPISODES = 512  # held at once, on each rank


def validate(run: RunState, tasks: TaskSet, method: Method | None = None) -> Iterator[list[Group]]:
    """Yields this rank's scored groups, a batch at a time, and adds to `run.metrics`.

    A collective, so every rank must run it to its end.
    """
    settings, own = run.settings, run.settings.eval
    # The same draws at every validation, so that a change in the result is the model's.
    sampling = Sampling(
        settings.eval_max_new_tokens, own.temperature, own.top_p, own.top_k,
        seed=settings.seed, stream=1,
    )  # fmt: skip
    samples = bool(run.rewards or (method and method.samples))
    size = max(1, _EPISODES // own.samples) * ranks.world_size()
    for start in range(0, len(tasks), size):
        numbers = ranks.share(range(start, min(start + size, len(tasks))))
        some = [tasks.task(n, position=n) for n in numbers]
        groups = run.sample(some, own.samples, sampling) if samples else []
        run.score(groups)
        if method:
            method.validate(some, groups)
        run.describe(groups, sampled=True)
        yield groups
