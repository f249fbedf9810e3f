"""From outcomes to scores, feedback and metrics."""

import re
from collections.abc import Collection, Sequence

from etude.data.chat.replies import split_thinking
from etude.episode import Episode, Group, Score, Task, flatten
from etude.errors import InputError
from etude.rewards.code.extraction import extract, readings
from etude.rewards.code.inside.wording import clipped
from etude.rewards.code.rows import COLUMNS, Suite, read_suite
from etude.rewards.code.running import Outcome, run
from etude.rewards.code.sandbox import Sandbox, SandboxError
from etude.rewards.code.settings import CodeSettings
from etude.rewards.reward import Call, Reward
from etude.system.threads import map_on_threads

_MAX_FEEDBACK = 1500  # characters
_Job = tuple[tuple[str, ...] | str, Suite]  # the code's readings, or why there is no code


class CodeReward(Reward):
    Settings = CodeSettings
    best_score = 1.0
    reads_turns = False

    def __init__(self, settings: CodeSettings) -> None:
        self._settings, self._sandbox = settings, Sandbox(settings)

    def _suite(self, task: Task) -> Suite | None:
        suite = read_suite(task.columns)
        if suite and self._settings.train_on == "visible" and not suite.visible:
            raise InputError(
                "the row has only hidden tests, and train_on is 'visible'. Add 'tests'."
            )
        return suite and suite.hiding(self._settings.hidden)

    def columns_read(self) -> Collection[str]:
        return COLUMNS

    def lacks(self, task: Task) -> str | None:
        if self._suite(task):
            return None
        return (
            "the row has no tests for the reward code. "
            "Give it 'tests', such as [\"assert add(1, 2) == 3\"]."
        )

    def probe(self) -> None:
        self._sandbox.probe()

    def score(self, groups: Sequence[Group], call: Call) -> list[Score]:
        episodes = flatten(groups)
        tasks = {id(episode.task): episode.task for episode in episodes}
        suites = {key: self._suite(task) for key, task in tasks.items()}
        jobs = [_job(e, suite) if (suite := suites[id(e.task)]) else None for e in episodes]
        distinct = [job for job in dict.fromkeys(jobs) if job]
        found = map_on_threads(self._run, distinct, self._settings.workers)
        outcomes = dict(zip(distinct, found, strict=True))
        untested = Score(None, "The row has no tests.")
        return [self._score(job[1], outcomes[job], call) if job else untested for job in jobs]

    def _run(self, job: _Job) -> Outcome | str:
        """The outcome, or how the sandbox failed."""
        program, suite = job
        if isinstance(program, str):
            return Outcome({}, unloaded=program)
        try:
            return run(self._sandbox, self._settings, program, suite)
        except SandboxError as error:
            return str(error)

    def _score(self, suite: Suite, outcome: Outcome | str, call: Call) -> Score:
        if isinstance(outcome, str):
            return Score(None, outcome, crashed=True)
        passed = [outcome.faults.get(number) == "" for number in range(len(suite))]
        visible, hidden = passed[: suite.visible], passed[suite.visible :]
        call.metrics.add(f"rewards/{call.name}/timed_out", outcome.timed_out)
        for name, part in (("visible", visible), ("hidden", hidden)):
            if hidden and part:
                call.metrics.add(f"rewards/{call.name}/{name}_accuracy", all(part))

        counted = passed if self._settings.train_on == "all" else visible
        if outcome.unloaded:
            feedback = f"The tests could not run. {outcome.unloaded}"
        elif not all(visible):
            number = visible.index(False)
            feedback = f"Test {number + 1} of {len(visible)} failed:\n{outcome.faults[number]}"
        else:  # this tells no more than the score does
            feedback = "" if all(counted) else "The code fails a hidden test."
        value = sum(counted) / len(counted) if self._settings.partial else float(all(counted))
        # Bounded, the same in every run, and with no lone surrogate, which a tokenizer refuses.
        feedback = clipped(re.sub(r" at 0x[0-9a-f]+>", ">", feedback), _MAX_FEEDBACK - 3)
        return Score(value, feedback.encode(errors="replace").decode())


def _job(episode: Episode, suite: Suite) -> _Job:
    reply = split_thinking(episode.text)[1]
    if reply is None:
        return "The thinking never ends, so the reply has no code.", suite
    script = suite.script
    names = script.wanted if script else [name for name in [suite.cases[0].function] if name]
    if not (code := extract(reply, names).rstrip()):
        return "The reply has no code.", suite
    return readings(code, script.prompt if script else "", names), suite
