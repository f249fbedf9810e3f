"""The `logprob` reward: how well a sample's reasoning helps a model predict a known continuation.

After fairseq2's online training. `s` is the scorer's mean log-prob of the continuation given the
prefix and the reasoning, and `s0` that given the prefix alone. With `f = s` or `f = −exp(−s)`,
the reward is `f`, `f − f0` or `100·(f − f0)/|f0|`.
"""

import math
from collections.abc import Collection, Sequence
from functools import cached_property

from etude.engine.device.hardware import Hardware
from etude.engine.device.memory import ModelSize
from etude.engine.load.frozen import load_frozen
from etude.engine.load.location import model_location
from etude.engine.load.source import Source
from etude.episode import Episode, Group, Score, Task, flatten
from etude.errors import InputError
from etude.rewards.models.passage import Ids, Passage, Reader
from etude.rewards.models.scorer import run_once_each
from etude.rewards.models.settings import LogprobSettings
from etude.rewards.reward import Call, Reward

_KEY = "rewards.logprob.model"
_SLACK = 16  # more than the BOS and the spaces that a context can gain

_Job = tuple[Ids, Ids]  # a context, and the tokens that are scored after it


class LogprobReward(Reward):
    Settings = LogprobSettings

    def __init__(self, settings: LogprobSettings) -> None:
        self._settings = settings
        if settings.form == "absolute":
            self.best_score = self._measure(0.0)

    @cached_property
    def _source(self) -> Source:
        own = self._settings
        return Source.find(_KEY, *(model_location(_KEY, x) for x in (own.model, own.tokenizer)))

    @cached_property
    def _reader(self) -> Reader:
        own = self._settings
        return Reader(self._source.tokenizer, skip=own.skip, tokens=own.tokens, space=own.space)

    def probe(self) -> None:
        _ = self._reader

    def parameter_count(self) -> int:
        return ModelSize.of(self._source.skeleton()).parameters

    def load(self, device: str, precision: str) -> None:
        source, hardware = self._source, Hardware.choose(device, precision)
        self._model = load_frozen(source, hardware, source.vocabulary, self._settings.token_budget)

    def columns_read(self) -> Collection[str]:
        return "continuation", "reason_start_wrap", "reason_end_wrap"

    def lacks(self, task: Task) -> str | None:
        own, passage = self._settings, Passage.of(task)
        if not passage.prefix.strip():
            return "the row has no prefix for the reward logprob. Give it a 'prompt'."
        if not passage.continuation.strip():
            return (
                "the row has no continuation for the reward logprob. Give it a 'continuation', or "
                "cut plain text with data.text."
            )
        # A token is at least a byte, which spares most rows from being tokenized here.
        thought = passage.thought("", tags=own.tags)
        bound = len((passage.prefix + thought).encode(errors="replace")) + own.tokens + _SLACK
        if not (own.skip or self._source.lacking or self._too_long(bound)):
            return None
        target = self._reader.target(passage)
        if not target.scored:
            return (
                f"rewards.logprob.skip leaves none of the continuation's {len(target.skipped)} "
                "tokens to score. Lower it."
            )
        contexts = [self._reader.with_reasoning(passage, target, thought)]
        if own.form != "absolute":
            contexts.append(self._reader.without_reasoning(passage, target))
        self._source.check_ids((*contexts[0], *target.scored), "the text")
        if fault := self._too_long(max(map(len, contexts)) + len(target.scored)):
            raise InputError(
                f"even with no reasoning, {fault} Shorten the prefix, or lower "
                "rewards.logprob.tokens."
            )
        return None

    def _too_long(self, length: int) -> str | None:
        source = self._source
        if not source.context or length <= source.context:
            return None
        return f"{length} tokens do not fit in the {source.context}-token context of {source.name}."

    def score(self, groups: Sequence[Group], call: Call) -> list[Score]:
        by_task: dict[int, list[Episode]] = {}
        for episode in flatten(groups):
            by_task.setdefault(id(episode.task), []).append(episode)
        jobs: dict[Episode, list[_Job]] = {}
        scores: dict[Episode, Score] = {}
        for episodes in by_task.values():
            if fault := self.lacks(episodes[0].task):
                scores |= dict.fromkeys(episodes, Score(None, fault))
                continue
            for episode, needed in zip(episodes, self._jobs(episodes), strict=True):
                if fault := self._too_long(sum(map(len, needed[0]))):
                    advice = "Lower sample.max_new_tokens, or shorten the prefixes."
                    scores[episode] = Score(None, f"{fault} {advice}", crashed=True)
                else:
                    jobs[episode] = needed
        # A task's jobs are adjacent, so that they share its prefix in the tree.
        found = run_once_each((job for needed in jobs.values() for job in needed), self._means)
        for episode, needed in jobs.items():
            means = [mean for job in needed if isinstance(mean := found[job], float)]
            faults = [mean for job in needed if isinstance(mean := found[job], str)]
            scores[episode] = (
                Score(None, faults[0], crashed=True) if faults else self._verdict(call, *means)
            )
        return [scores[episode] for episode in flatten(groups)]

    def _jobs(self, episodes: Sequence[Episode]) -> list[list[_Job]]:
        """For each episode of one task, the job of `s` and, if the form has it, that of `s0`."""
        own, reader, passage = self._settings, self._reader, Passage.of(episodes[0].task)
        target = reader.target(passage)
        alone = [] if own.form == "absolute" else [reader.without_reasoning(passage, target)]
        thoughts = (passage.thought(episode.text, tags=own.tags) for episode in episodes)
        contexts = ([reader.with_reasoning(passage, target, text), *alone] for text in thoughts)
        return [[(context, target.scored) for context in needed] for needed in contexts]

    def _means(self, jobs: list[_Job]) -> list[float]:
        lines = [Episode(Task(""), completion_ids=[*scored]) for _, scored in jobs]
        logprobs = self._model.logprobs(lines, 1.0, prompts=[context for context, _ in jobs])
        return [float(values.double().mean()) for values in logprobs]

    def _measure(self, mean: float) -> float:
        return mean if self._settings.measure == "logprob" else -_perplexity(mean)

    def _verdict(self, call: Call, mean: float, baseline: float | None = None) -> Score:
        """The feedback quotes none of the continuation, or the reasoning could just repeat it."""
        call.metrics.add(f"rewards/{call.name}/logprob", mean)
        value = self._measure(mean)
        feedback = (
            f"After your reasoning, the next text has a perplexity of {_perplexity(mean):.4g}"
        )
        if baseline is None:
            return Score(value, f"{feedback}. Lower is better.")
        call.metrics.add(f"rewards/{call.name}/helped", mean > baseline)
        value -= (alone := self._measure(baseline))
        if self._settings.form == "percent":
            value *= 100 / max(abs(alone), 1e-6)  # a certain continuation has a log-prob of 0
        feedback += f", against {_perplexity(baseline):.4g} with no reasoning."
        if mean > baseline:
            return Score(value, f"{feedback} Your reasoning helped to predict it.")
        advice = "Your reasoning did not help. Work out what the text will say next, in its terms."
        return Score(value, f"{feedback} {advice}")


def _perplexity(mean: float) -> float:
    return math.exp(min(-mean, 700))  # beyond that, a float overflows
