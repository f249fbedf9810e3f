"""The `math` reward: 1 when the final answer, outside any thinking, equals the row's."""

from collections.abc import Sequence

from pydantic import Field

from etude.config.section import Section
from etude.episode import Group, Score, Task, flatten
from etude.rewards.reward import Call, Reward, lacks_answer
from etude.rewards.rules.math_notation import cues
from etude.system.workers import WorkerPool


class MathSettings(Section):
    timeout: float = Field(5.0, gt=0, le=3600)
    """Seconds for one check. One that takes longer is killed, and scores 0."""


class MathReward(Reward):
    Settings = MathSettings
    best_score = 1.0
    reads_turns = False

    def __init__(self, settings: MathSettings) -> None:
        self._timeout = settings.timeout
        self._pool = WorkerPool("etude.rewards.rules.math_judge")

    def lacks(self, task: Task) -> str | None:
        return lacks_answer(task, "math")

    def score(self, groups: Sequence[Group], call: Call) -> list[Score]:
        pairs = [(e.text, e.task.answer, cues(str(e.task.prompt))) for e in flatten(groups)]
        jobs = [pair for pair in dict.fromkeys(pairs) if pair[1] is not None]
        scores, late = {}, Score(0.0, f"Checking the answer took over {self._timeout:g} seconds.")
        for job, result in zip(jobs, self._pool.map(jobs, self._timeout), strict=True):
            if isinstance(result, TimeoutError):
                scores[job] = late
            elif isinstance(result, Exception):
                scores[job] = Score(None, str(result), crashed=True)
            else:
                scores[job] = Score(*result)
        return [scores.get(pair, Score(None, "The row has no answer.")) for pair in pairs]

    def close(self) -> None:
        self._pool.close()
