"""The two contracts for an environment: TRL's factory, and Gymnasium's `reset` and `step`."""

import copy
import inspect
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from etude.config.tables.env import EnvSettings
from etude.data.read.cells import ANY_COLUMN
from etude.episode import Task
from etude.errors import InputError, did_you_mean
from etude.rewards.logs import finite
from etude.rewards.reward import quoted
from etude.rollouts.env.base import user_object
from etude.rollouts.env.caller import Caller
from etude.rollouts.env.conversation import Crash
from etude.rollouts.env.results import Unreadable, as_text
from etude.rollouts.tools.tool import Tool
from etude.system.plugins import Keywords


class EnvSpec:
    """Says how one class of environment is made and started, and what its methods offer."""

    needs: tuple[str, ...] = ("reset",)
    is_game = False

    def __init__(self, key: str, given: Any, *, routed: bool = False) -> None:
        """`key` is its setting. It is `routed` if rows choose it by their `environment` column."""
        self.key, self.make, self._routed = key, user_object(key, given), routed
        self.tools: list[Tool] = []
        self.scores = True
        self.uses_rng = False  # whether it has been seen to use the global random generators
        self.probed: set[str] = set()  # the methods that have had a call to find that out
        self.reused = False  # whether an instance serves one episode after another
        self.idle: list[tuple[Any, Caller]] = []  # each with the thread that it was made on

    def read_methods(self, instance: Any) -> None:
        for name in self.needs:
            if not callable(getattr(instance, name, None)):
                raise InputError(f"{self.key}: {type(instance).__name__} needs a method {name}().")
        self._reset = Keywords(instance.reset)

    def columns_read(self) -> Collection[str]:
        return {*self._reset.named, "seed", *[ANY_COLUMN] * self._reset.takes_any}

    def check(self, task: Task) -> None:
        for name in self._reset.required:
            if name not in {*task.columns, "seed", "prompt"}:
                raise InputError(
                    f"{task.origin}: reset() of {self.key} needs '{name}', which the row lacks. "
                    f"{did_you_mean(name, task.columns)}"
                )

    def reset(self, environment: Any, task: Task, seed: int) -> Any:
        """Call its `reset` with the row's columns and the seed."""
        row, named = copy.deepcopy({"prompt": task.prompt, **task.columns}), self._reset.named
        # A row's `seed` that is no whole number means something else, and stays as it is.
        other_seed = row.get("seed") not in (None, "") and not str(row["seed"]).isdecimal()
        if (self.is_game or "seed" in named) and not other_seed:
            row["seed"] = seed
        # etude's columns go only to a `reset` that names them, as it may pass `**kwargs` on.
        added = {"prompt", "episode"} if row["prompt"] == "" else set()
        added |= {"environment"} if self._routed else set()
        row = {key: value for key, value in row.items() if key not in added - named}
        return environment.reset(**Keywords(environment.reset).select(row))

    def with_observation(self, task: Task, observation: Any) -> Task:
        """Put what `reset` returned into the task's prompt."""
        return _appended(task, _observed("reset()", observation))


class FactorySpec(EnvSpec):
    def read_methods(self, instance: Any) -> None:
        super().read_methods(instance)
        self.scores = hasattr(instance, "get_reward")
        # As in TRL. With no `close`, a new one for each episode would pile up their connections.
        self.reused = not close_method(instance)
        not_tools = {"reset", "get_reward", *["close"] * bool(close_method(instance))}
        # Looked up on the class, as a property of the instance may fail before `reset`.
        self.tools = [
            Tool.of(self.key, getattr(instance, name))
            for name, _ in inspect.getmembers(type(instance), inspect.isfunction)
            if name not in not_tools and not name.startswith("_")
        ]


class GymSpec(EnvSpec):
    needs = ("reset", "step")
    is_game = True

    def with_observation(self, task: Task, observation: Any) -> Task:
        has_info = isinstance(observation, tuple) and len(observation) == 2
        first, info = observation if has_info else (observation, None)
        if not (observation := _observed("reset()", first, info)) and first is None:
            return task
        if "prompt" not in self._reset.named and task.messages[-1]["content"] not in observation:
            return _appended(task, f"\n\n{observation}")
        system = [message for message in task.messages[:1] if message["role"] == "system"]
        images = "".join(mark for mark in task.images if mark not in str([system, observation]))
        prompt = [*system, {"role": "user", "content": f"{images}{observation}"}]
        return replace(task, prompt=prompt, prompt_ids=())


def _appended(task: Task, text: str) -> Task:
    if isinstance(task.prompt, str):
        return replace(task, prompt=task.prompt + text, prompt_ids=())
    *earlier, last = task.prompt
    prompt = [*earlier, last | {"content": last["content"] + text}]
    return replace(task, prompt=prompt, prompt_ids=())


def _observed(source: str, observation: Any, info: Any = None) -> str:
    """Turn an observation into text, with the `suffix` in which GEM's games keep their board."""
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


def close_method(environment: Any) -> Callable[[], Any] | None:
    """Return its `close`, unless that needs arguments and so is a tool, as `close(ticket)` is."""
    close = getattr(environment, "close", None)
    return close if callable(close) and not Keywords(close).required else None


def specs_of(settings: EnvSettings) -> dict[str | None, EnvSpec]:
    """The specs by the names in rows' `environment` column. A lone one has the key None."""
    if isinstance(several := settings.factory, dict):
        if not several:
            raise InputError("env.factory is an empty table. Name a class, or remove it.")
        return {
            name: FactorySpec(f"env.factory.{name}", each, routed=True)
            for name, each in several.items()
        }
    if settings.factory is not None:
        return {None: FactorySpec("env.factory", settings.factory)}
    return {} if settings.gym is None else {None: GymSpec("env.gym", settings.gym)}
