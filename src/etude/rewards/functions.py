"""Users' reward functions, written as for TRL (batched) or as for verl (one at a time)."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any

from etude.data.layouts import ANY_COLUMN
from etude.episode import Episode, Group, Score, flatten
from etude.errors import EndpointError, InputError, first_line
from etude.eventloop import EventLoop
from etude.rewards.reward import Call, Reward

_BATCHED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_SINGLE = ("data_source", "solution_str", "ground_truth", "extra_info")


class FunctionReward(Reward):
    def __init__(self, name: str, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._name, self._function, self._options = name, function, options
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._named = {p.name for p in named}
        self._required = [p.name for p in named if p.default is p.empty]
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._single = "solution_str" in self._named
        self._columns: dict[str, None] = {}
        self._loop: EventLoop | None = None
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        if not self._takes_any and (unknown := options.keys() - self._named):
            raise InputError(f"rewards: {name} takes no option '{min(unknown)}'. Remove it.")

    def columns_read(self) -> Collection[str]:
        if not self._single:
            return (self._named - self._options.keys()) | (
                {ANY_COLUMN} if self._takes_any else set()
            )
        # A row without `extra_info` is passed whole in its place.
        whole = self._takes_any or "extra_info" in self._named
        return ["reward_model", "ground_truth", *["extra_info", ANY_COLUMN] * whole]

    def check(self, columns: Collection[str]) -> None:
        self._columns |= dict.fromkeys(columns)
        given = _SINGLE if self._single else (*_BATCHED, *columns)
        for name in self._required:
            if name not in given and name not in self._options:
                raise InputError(
                    f"The reward {self._name} needs '{name}', which is no column of the data. "
                    f"It can take: {', '.join(dict.fromkeys(given))}."
                )

    def score(self, groups: Sequence[Group], call: Call) -> list[Score]:
        episodes = flatten(groups)
        if self._single:
            results = self._call_all([self._single_keywords(episode) for episode in episodes])
            return [self._read(result, call) for result in results]

        [results] = self._call_all([self._batched_keywords(episodes, call)])
        if not isinstance(results, BaseException):
            results = results.tolist() if hasattr(results, "tolist") else results
            if isinstance(results, list | tuple) and len(results) == len(episodes):
                return [self._read(result, call) for result in results]
            wrong = f"it returned {results!r:.40}, not a list of {len(episodes)} scores"
            return [Score(None, wrong, crashed=True)] * len(episodes)
        if len(episodes) == 1:
            return [self._read(results, call)]
        # Find the episodes that it crashes on. Groups stay whole for as long as they can.
        parts = groups if len(groups) > 1 else [[episode] for episode in episodes]
        return [score for part in parts for score in self.score([part], call)]

    def _single_keywords(self, episode: Episode) -> dict[str, Any]:
        columns = episode.task.columns
        stated = columns.get("reward_model")
        truth = stated.get("ground_truth") if isinstance(stated, Mapping) else None
        if truth is None:
            truth = episode.task.answer or columns.get("ground_truth")
        extra = columns.get("extra_info") or dict(columns)
        values = (columns.get("data_source"), episode.text, truth, extra)
        return dict(zip(_SINGLE, values, strict=True))

    def _batched_keywords(self, episodes: Sequence[Episode], call: Call) -> dict[str, Any]:
        def log_extra(column: str, values: Sequence[Any]) -> None:
            for episode, value in zip(episodes, values, strict=True):
                episode.logged[column] = value

        tasks = [episode.task for episode in episodes]
        names = self._columns | {name: None for task in tasks for name in task.columns}
        return {
            **{name: [task.columns.get(name) for task in tasks] for name in names},
            "prompts": [task.prompt for task in tasks],
            "completions": [
                e.text
                if isinstance(e.task.prompt, str)
                else [{"role": "assistant", "content": e.text}]
                for e in episodes
            ],
            "completion_ids": [[*episode.completion_ids] for episode in episodes],
            "trainer_state": call.state,
            "log_metric": lambda name, value: call.metrics.add(name, float(value)),
            "log_extra": log_extra,
        }

    def _call_all(self, calls: Sequence[dict[str, Any]]) -> list[Any]:
        """Each call's result or exception. Async calls run concurrently."""
        results: list[Any] = []
        for keywords in calls:
            taken = {k: v for k, v in keywords.items() if self._takes_any or k in self._named}
            try:
                results.append(self._function(**{**taken, **self._options}))
            except (Exception, SystemExit) as error:  # it may run a sample's call of exit()
                results.append(error)
        waiting = [n for n, result in enumerate(results) if inspect.isawaitable(result)]
        if waiting:
            for n, result in zip(waiting, self._await([results[n] for n in waiting]), strict=True):
                results[n] = result
        for result in results:
            if isinstance(result, EndpointError):
                raise result
        return results

    def _await(self, awaitables: list[Awaitable[Any]]) -> list[Any]:
        async def one(awaitable: Awaitable[Any]) -> Any:
            try:
                return await awaitable
            except SystemExit as error:  # it would end the loop
                return error

        async def together() -> list[Any]:
            return await asyncio.gather(*map(one, awaitables), return_exceptions=True)

        self._loop = self._loop or EventLoop()
        return self._loop.run(together())

    def _read(self, result: Any, call: Call) -> Score:
        if isinstance(result, BaseException):
            return Score(None, first_line(result), crashed=True)
        value, feedback = result, ""
        if isinstance(result, Mapping) and "score" in result:
            value, feedback = result["score"], str(result.get("feedback") or "")
            for key, extra in result.items():
                if key != "score" and isinstance(extra, int | float):
                    call.metrics.add(f"rewards/{call.name}/{key}", extra)
        if value is None:
            return Score(None, feedback)
        try:
            if not isinstance(value, str) and math.isfinite(number := float(value)):
                return Score(number, feedback)
        except (TypeError, ValueError, OverflowError):
            pass
        return Score(None, f"it returned {result!r:.40}, not a finite number", crashed=True)

    def close(self) -> None:
        if loop := self._loop:
            self._loop = None
            loop.close()
