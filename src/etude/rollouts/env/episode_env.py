"""One episode's environment and tools, from its making to its closing."""

import copy
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from etude.config.tables import EnvSettings
from etude.data.chat.calls import tool_name
from etude.engine.decode.session import wait_for_any
from etude.episode import Episode, Message, Task
from etude.errors import did_you_mean
from etude.hiding import hide
from etude.rollouts.env.caller import Caller, CallTimeout, quotable
from etude.rollouts.env.conversation import Crash
from etude.rollouts.env.health import WORKED
from etude.rollouts.env.results import Unreadable, as_text
from etude.rollouts.env.rng import Dice, global_state
from etude.rollouts.env.spec import Kind, closer, read_reward, read_step
from etude.rollouts.rollout import Waiting
from etude.rollouts.tools.tool import Tool
from etude.rollouts.user_code import keywords
from etude.system.plugins import located
from etude.system.signals import interruptible
from etude.system.threads import Overdue, run_here

_NO_SIGNALS = "signal only works in main thread"


class Instance:
    def __init__(
        self,
        episode: Episode,
        kind: Kind | None,
        shared: Mapping[str, Tool],
        caller: Caller,
        settings: EnvSettings,
        seed: int,
        unguarded: set[Future[Any]],
    ) -> None:
        """`unguarded` has every episode's calls that run without generators of their own."""
        self._unguarded = unguarded
        self.episode, self._kind, self._caller, self._settings = episode, kind, caller, settings
        self._shared, self._seed, self._dice = shared, seed, Dice(seed)
        self._closing: Future[Any] | None = None
        self._pending = 0  # calls that have not ended, though their time may have

    def _call(
        self, work: Callable[[], Any], *, rolls: bool = False, timed: bool = True
    ) -> Waiting[Any]:
        """With `rolls` no other episode moves, as the global generators are this one's."""
        limit = self._settings.timeout if timed else None
        self._pending += 1
        if rolls:
            for other in [*self._unguarded]:  # or it might draw from this episode's generators
                wait_for_any([other])
            with self._dice.in_hand():
                wait_for_any([future := self._caller.start(work, limit)])
        else:
            future = self._caller.start(work, limit)
            if timed:  # the others run in a process of their own
                self._unguarded.add(future)
                future.add_done_callback(self._unguarded.discard)
            yield future
        self._pending -= not isinstance(error := future.exception(), CallTimeout)
        if not error:
            return future.result()
        self.episode.interaction.counts["timeouts"] += isinstance(error, CallTimeout)
        raise _Failed(error)

    def _vital(self, name: str, work: Callable[[], Any], *, rolls: bool) -> Waiting[Any]:
        try:
            return (yield from self._call(work, rolls=rolls))
        except _Failed as failed:
            late = isinstance(failed.error, CallTimeout)
            raise Crash(
                f"{name} failed: {failed.error if late else located(failed.error)}"
            ) from None

    def reset(self) -> Waiting[Task]:
        """The episode's task, as its environment poses it."""
        kind, episode, task = self._kind, self.episode, self.episode.task
        if not kind:
            return task

        def make() -> None:
            episode.interaction.environment = kind.make()

        def start() -> Any:
            if episode.interaction.environment is None:
                make()
            return kind.reset(episode.interaction.environment, task, self._seed)

        if kind.idle:
            episode.interaction.environment, self._caller = kind.idle.pop()
        elif kind.reused:  # apart, so that `reset` draws the same in a new one as in an old
            yield from self._vital("reset()", make, rolls=kind.rolls is not False)
            kind.rolls, self._dice = self._dice.used or kind.rolls, Dice(self._seed)
        rolls = kind.rolls is not False  # another episode may have drawn while this one was made
        before = None if rolls else global_state()
        found = yield from self._vital("reset()", start, rolls=rolls)
        if before and (kind.rolls or global_state() != before):  # it draws only for some rows
            kind.rolls = True
            found = yield from self._vital("reset()", start, rolls=True)
        kind.rolls = kind.rolls or self._dice.used
        task = task if found is None else kind.opened(task, found)
        if task.prompt == "":
            raise Crash("the row has no 'prompt', and reset() returned none")
        return task

    def step(self, text: str) -> Waiting[tuple[Message, float, bool]]:
        """What the game says, its reward, and whether it is over."""
        kind, work = self._kind, partial(self.episode.interaction.environment.step, text)
        assert kind
        rolls, kind.stepped = kind.rolls or not kind.stepped, True
        before = None if rolls else global_state()
        result = yield from self._vital("step()", work, rolls=rolls)
        kind.rolls = kind.rolls or self._dice.used or bool(before and before != global_state())
        observation, reward, over = read_step(result)
        return {"role": "user", "content": self._shown(observation)}, reward, over

    def final_reward(self, answer: str) -> Waiting[float | None]:
        work = self.episode.interaction.environment.get_reward
        if "answer" in keywords(work)[0]:
            work = partial(work, answer=answer)
        found = yield from self._vital("get_reward()", work, rolls=self._methods_roll)
        return read_reward("get_reward()", found)

    @property
    def _methods_roll(self) -> bool:
        """Only in lockstep, as slow methods would then wait for each other."""
        return bool(self._settings.lockstep and self._kind and self._kind.rolls)

    def answer(self, call: Message) -> Waiting[Message]:
        name, arguments = call["function"]["name"], copy.deepcopy(call["function"]["arguments"])
        offered = [tool_name(schema) for schema in self.episode.task.tools or ()]
        if name not in offered:
            return self.refuse(f"There is no tool '{name}'. {did_you_mean(name, offered)}", name)
        shared = self._shared.get(name)
        function = (
            shared.function if shared else getattr(self.episode.interaction.environment, name)
        )
        try:
            result = yield from self._use(partial(function, **arguments), shared)
            text = as_text(result)
        except Unreadable as error:
            return self._failed(name, error)
        except _Failed as failed:
            if isinstance(failed.error, Crash):  # such as the death of a tool's server
                raise failed.error from None
            return self._failed(name, failed.error)
        self.episode.interaction.counts.update(["calls", f"{WORKED}{name}"])
        message = {"role": "tool", "name": name, "content": self._shown(text)}
        if isinstance(result, list):
            self.episode.interaction.listed.append((message, [*result]))
        return message

    def _failed(self, name: str, error: BaseException) -> Message:
        why = str(error) if isinstance(error, Unreadable) else located(error)
        self.episode.interaction.errors.append(f"{name}: {why}")
        return self.refuse(str(error) or type(error).__name__, name)

    def _use(self, work: Callable[[], Any], shared: Tool | None) -> Waiting[Any]:
        """TRL calls tools on the main thread, so some set alarms, which work nowhere else."""
        if not (shared and shared.sets_signals.is_set()):
            rolls, timed = not shared and self._methods_roll, not (shared and shared.keeps_time)
            try:
                return (yield from self._call(work, rolls=rolls, timed=timed))
            except _Failed as failed:
                if not (type(failed.error) is ValueError and _NO_SIGNALS in str(failed.error)):
                    raise
                # An environment has state, so its call cannot be made a second time.
                if not (shared and interruptible()) or iscoroutinefunction(shared.function):
                    why = f"{located(failed.error)}. Remove the signal, and set env.timeout"
                    raise Crash(f"a tool failed: {why}") from None
                shared.sets_signals.set()
        try:
            return run_here(work, limit := self._settings.timeout)
        except Overdue:
            self.episode.interaction.counts["timeouts"] += 1
            raise _Failed(CallTimeout.after(limit)) from None
        except (Exception, SystemExit) as error:
            raise _Failed(quotable(error)) from None

    def refuse(self, why: str, name: str = "tool") -> Message:
        self.episode.interaction.counts.update(calls=1, failed_calls=1)
        told = str({"error": hide(why)})  # as TRL writes it
        return {"role": "tool", "name": name, "content": self._shown(told)}

    def _shown(self, text: str) -> str:
        text = str(hide(text, data=True)).encode(errors="replace").decode()
        limit = self._settings.max_result
        if (extra := len(text) - limit) <= 0:
            return text
        start = (limit + 1) // 2
        return f"{text[:start]}\n[{extra:,} characters left out]\n{text[start + extra :]}"

    def close(self) -> Future[Any] | None:
        """Starts closing the environment, the first time that it is called."""
        if not self._closing and (close := closer(self.episode.interaction.environment)):
            self._closing = self._caller.start(close, self._settings.timeout)
        if not self._reusable():
            self._caller.close()
        return self._closing

    def _reusable(self) -> bool:
        sound = not (self._pending or self.episode.interaction.outcome.crashed)
        return bool(self._kind and self._kind.reused and sound)

    def release(self) -> None:
        """After `close`, once nothing will look at the environment."""
        if self._kind and self._reusable():
            self._kind.idle.append((self.episode.interaction.environment, self._caller))
        self.episode.interaction.environment, self.episode.interaction.listed = None, []


class _Failed(Exception):
    """Carries what a user's code raised, which may be SystemExit."""

    def __init__(self, error: BaseException) -> None:
        self.error = error
