"""The two contracts for an environment: TRL's factory, and Gymnasium's `reset` and `step`."""

import copy
import inspect
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from etude.config.tables import EnvSettings
from etude.data.read.cells import ANY_COLUMN
from etude.episode import Task
from etude.errors import InputError, did_you_mean
from etude.rewards.logbook import finite
from etude.rewards.reward import quoted
from etude.rollouts.env.caller import Caller
from etude.rollouts.env.conversation import Crash
from etude.rollouts.env.results import Unreadable, as_text
from etude.rollouts.tools.tool import Tool
from etude.rollouts.user_code import keywords, taken, user_object


class Kind:
    """How one class of environment is made and started. An instance serves one episode at once."""

    needs: tuple[str, ...] = ("reset",)
    steps = False

    def __init__(self, key: str, given: Any, *, routed: bool = False) -> None:
        self.key, self.make, self._routed = key, user_object(key, given), routed
        self.tools: list[Tool] = []
        self.scores = True
        self.rolls: bool | None = None  # whether it uses the global generators, once that is seen
        self.stepped = False  # whether a call of `step` has been watched for that
        self.reused = False
        self.idle: list[tuple[Any, Caller]] = []  # each with the thread that it was made on

    def study(self, specimen: Any) -> None:
        for name in self.needs:
            if not callable(getattr(specimen, name, None)):
                raise InputError(f"{self.key}: {type(specimen).__name__} needs a method {name}().")
        self._named, self._takes_any = keywords(specimen.reset)

    def retire(self) -> None:
        while self.idle:
            self.idle.pop()[1].close()

    def columns_read(self) -> Collection[str]:
        return {*self._named, "seed", *[ANY_COLUMN] * self._takes_any}

    def check(self, task: Task) -> None:
        for name, required in self._named.items():
            if required and name not in {*task.columns, "seed", "prompt"}:
                raise InputError(
                    f"{task.origin}: reset() of {self.key} needs '{name}', which the row lacks. "
                    f"{did_you_mean(name, task.columns)}"
                )

    def reset(self, environment: Any, task: Task, seed: int) -> Any:
        row = copy.deepcopy({"prompt": task.prompt, **task.columns})
        # A row's own `seed` that is no whole number means something else, and stays as it is.
        other = row.get("seed") not in (None, "") and not str(row["seed"]).isdecimal()
        seeded = {"seed": seed} if (self.steps or "seed" in self._named) and not other else {}
        # It may pass its keywords on to something that takes none of etude's own.
        own = {"prompt", "episode"} if row["prompt"] == "" else set()
        own |= {"environment"} if self._routed else set()
        row = {k: v for k, v in row.items() if k not in own or k in self._named}
        return environment.reset(**taken(environment.reset, row | seeded))

    def opened(self, task: Task, observation: Any) -> Task:
        """The task, given what `reset` returned, which was not None."""
        raise NotImplementedError


class Factory(Kind):
    def study(self, specimen: Any) -> None:
        super().study(specimen)
        self.scores = hasattr(specimen, "get_reward")
        # As in TRL. With no `close`, a new one for each episode would pile up their connections.
        self.reused = not closer(specimen)
        own = {"reset", "get_reward", *["close"] * bool(closer(specimen))}
        # Looked up on the class, as a property of the instance may fail before `reset`.
        self.tools = [
            Tool.of(self.key, getattr(specimen, name))
            for name, _ in inspect.getmembers(type(specimen), inspect.isfunction)
            if name not in own and not name.startswith("_")
        ]

    def opened(self, task: Task, observation: Any) -> Task:
        return _appended(task, _observed("reset()", observation))


class Gym(Kind):
    needs = ("reset", "step")
    steps = True

    def opened(self, task: Task, observation: Any) -> Task:
        has_info = isinstance(observation, tuple) and len(observation) == 2
        first, info = observation if has_info else (observation, None)
        if not (observation := _observed("reset()", first, info)) and first is None:
            return task
        own = task.messages[-1]["content"]
        if "prompt" not in self._named and own not in observation:
            return _appended(task, f"\n\n{observation}")
        system = [message for message in task.messages[:1] if message["role"] == "system"]
        told = "".join(mark for mark in task.images if mark not in str([system, observation]))
        prompt = [*system, {"role": "user", "content": f"{told}{observation}"}]
        return replace(task, prompt=prompt, prompt_ids=())


def _appended(task: Task, text: str) -> Task:
    if isinstance(task.prompt, str):
        return replace(task, prompt=task.prompt + text, prompt_ids=())
    *earlier, last = task.prompt
    prompt = [*earlier, last | {"content": last["content"] + text}]
    return replace(task, prompt=prompt, prompt_ids=())


def _observed(source: str, observation: Any, info: Any = None) -> str:
    """GEM's games keep their board in `info`."""
    suffix = info.get("suffix") if isinstance(info, dict) else None
    try:
        texts = [as_text(part) for part in (observation, suffix) if part is not None]
    except Unreadable as error:
        raise Crash(f"{source} failed: {error}") from None
    return "\n".join(filter(None, texts))


def read_step(result: Any) -> tuple[str, float, bool]:
    """The observation, the reward, and whether the game is over."""
    if not (isinstance(result, tuple | list) and len(result) == 5):
        wanted = "(observation, reward, terminated, truncated, info)"
        raise Crash(f"step() returned {quoted(result)}, not {wanted}")
    observation, reward, terminated, truncated, info = result
    reward = read_reward("step()", reward) or 0.0
    return _observed("step()", observation, info), reward, bool(terminated or truncated)


def read_reward(source: str, value: Any) -> float | None:
    number = None if value is None or isinstance(value, str) else finite(value)
    if number is None and value is not None:
        raise Crash(f"{source} gave the reward {quoted(value)}, which is not a finite number")
    return number


def closer(environment: Any) -> Callable[[], Any] | None:
    """Its `close`, unless that needs arguments, and so is a tool such as `close(ticket)`."""
    close = getattr(environment, "close", None)
    return close if callable(close) and not any(keywords(close)[0].values()) else None


def kinds_of(settings: EnvSettings) -> dict[str | None, Kind]:
    """By the `environment` that a row names; under None where there is only one."""
    if isinstance(several := settings.factory, dict):
        if not several:
            raise InputError("env.factory is an empty table. Name a class, or remove it.")
        return {
            name: Factory(f"env.factory.{name}", each, routed=True)
            for name, each in several.items()
        }
    if settings.factory is not None:
        return {None: Factory("env.factory", settings.factory)}
    return {} if settings.gym is None else {None: Gym("env.gym", settings.gym)}
