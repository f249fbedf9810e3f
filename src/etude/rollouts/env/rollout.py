"""The policy calls tools until it answers; in a game, its answer is a move, and it goes on."""

import logging
from collections.abc import Collection, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

from etude.config.tables import EnvSettings
from etude.data.chat import multiturn
from etude.data.chat.calls import tool_name
from etude.data.chat.template import Template
from etude.engine.decode.draw import Sampling
from etude.episode import Episode, Interaction, Score, Task
from etude.errors import InputError, StoppedError, did_you_mean
from etude.rewards.environment import Unfinished
from etude.rollouts.env.base import Interactive
from etude.rollouts.env.caller import Caller
from etude.rollouts.env.conversation import Conversation
from etude.rollouts.env.episode_env import Instance
from etude.rollouts.env.health import ToolHealth
from etude.rollouts.env.rng import Dice, seed_of
from etude.rollouts.env.spec import Kind, closer, kinds_of
from etude.rollouts.rollout import Script, Waiting
from etude.rollouts.tools.tool import by_name
from etude.rollouts.tools.toolbox import load_tools
from etude.system.plugins import located
from etude.system.signals import abandonable

log = logging.getLogger(__name__)


class EnvRollout(Interactive):
    def __init__(self, settings: EnvSettings, template: Template) -> None:
        super().__init__(settings, template)
        self._open: list[Instance] = []
        self._calls: set[Future[Any]] = set()
        self._close_failed = False
        self._health = ToolHealth()
        with self.cleanup:  # unless all goes well
            self._kinds = kinds_of(settings)
            self._shared = by_name(load_tools(settings, self.cleanup))
            for kind in self._kinds.values():
                self._study(kind)
            if self._shared or any(kind.tools for kind in self._kinds.values()):
                multiturn.check_tools(template)
            if settings.gym is not None:
                multiturn.check_turns(template)
            kept = self.cleanup.pop_all()
        self.cleanup = kept
        self.makes_prompts = self.has_environments = bool(self._kinds)
        self.scores = any(kind.scores for kind in self._kinds.values())

    def _study(self, kind: Kind) -> None:
        """Make an instance, to see its methods."""
        with ExitStack() as ending, Dice(0).in_hand():
            caller = ending.enter_context(closing(Caller(self.pool)))
            if error := (made := caller.start(kind.make, self.settings.timeout)).exception():
                raise InputError(
                    f"{kind.key} failed when called with no arguments. {located(error)}"
                )
            try:
                kind.study(made.result())
            finally:  # its error is dropped, as `close` may count on what `reset` makes
                if close := closer(made.result()):
                    caller.start(close, self.settings.timeout).exception()
            if kind.reused:
                kind.idle.append((made.result(), caller))
                ending.pop_all()
                self.cleanup.callback(kind.retire)
        by_name([*self._shared.values(), *kind.tools])

    def _kind_of(self, task: Task) -> Kind | None:
        if not self._kinds or None in self._kinds:
            return self._kinds.get(None)
        if (name := str(task.columns.get("environment"))) not in self._kinds:
            own = f"is '{name}'" if "environment" in task.columns else "is missing"
            raise InputError(
                f"{task.origin}: the row's 'environment' {own}, and must be a name in env.factory. "
                + did_you_mean(name, map(str, self._kinds))
            )
        return self._kinds[name]

    def with_tools(self, task: Task, *, played: bool = True) -> Task:
        """A row that lists tools is shown just those."""
        if (kind := self._kind_of(task)) and played:
            kind.check(task)
        tools = by_name([*self._shared.values(), *(kind.tools if kind else ())])
        for name in map(tool_name, task.tools or ()):
            if name not in tools:
                raise InputError(
                    f"{task.origin}: the row has the tool '{name}', which nothing in [env] runs. "
                    "Add its function to env.tools, or remove it from the row."
                )
        return replace(task, tools=task.tools or [tool.schema for tool in tools.values()] or None)

    def columns_read(self) -> Collection[str]:
        read = {name for kind in self._kinds.values() for name in kind.columns_read()}
        return read | {"environment", "episode"} if read else read

    def converse(self, conversation: Conversation, sampling: Sampling) -> Script:
        episode, task = conversation.episode, conversation.episode.task
        kind, caller, seed = self._kind_of(task), Caller(self.pool), seed_of(task, sampling)
        instance = Instance(episode, kind, self._shared, caller, self.settings, seed, self._calls)
        self._open.append(instance)
        if (posed := (yield from instance.reset())) is not task:
            conversation.begin(posed)
        finished = yield from self._turns(conversation, instance, game=bool(kind and kind.steps))
        turns = [turn for turn in episode.turns if turn.by_policy]
        if kind and kind.steps:
            value: float | None = sum(turn.reward for turn in turns)
            feedback = "\n".join(message["content"] for message in turns[-1].response)
        elif kind and kind.scores:
            # A last turn that calls a tool was stopped by a limit, short of its answer.
            answer = "" if turns[-1].response else turns[-1].messages[0]["content"]
            value, feedback = (yield from instance.final_reward(answer)), ""
        else:
            return
        # Points that it has earned are a verdict, as in a game that goes on while it is won.
        episode.interaction.outcome = (Score if finished or (value or 0) > 0 else Unfinished)(
            value, feedback
        )

    def run(self, episode: Episode, sampling: Sampling) -> Script:
        yield from super().run(episode, sampling)
        if self.concurrency:  # which is a limit on those that are open
            instance = next(each for each in self._open if each.episode is episode)
            yield from filter(None, [instance.close()])

    def _turns(
        self, conversation: Conversation, instance: Instance, *, game: bool
    ) -> Waiting[bool]:
        """Returns whether the episode ended before a limit did."""
        while True:
            reply = yield from conversation.generate()
            response = []
            for call in reply.message.get("tool_calls", ()):
                response.append((yield from instance.answer(call)))
            # In the order written, as many templates pair a result with its call by nothing else.
            for place, fault in [*zip(reply.places, reply.malformed, strict=True)][::-1]:
                response.insert(place, instance.refuse(fault))
            if not response:
                if not game:
                    return True
                observation, reward, over = yield from instance.step(reply.message["content"])
                conversation.episode.annotate(reward=reward, response=(response := [observation]))
                if over:
                    return True
            if not conversation.tell(response):
                return False

    def review(self, episodes: Sequence[Episode], batch: Sequence[Interaction]) -> None:
        self._health.review([(report.counts, report.errors) for report in batch])
        super().review(episodes, batch)

    def release(self) -> None:
        instances, self._open = self._open, []
        futures = [future for instance in instances if (future := instance.close())]
        for instance in instances:
            instance.release()
        with suppress(StoppedError), abandonable():
            wait(futures)
        for future in futures:
            if future.done() and (error := future.exception()) and not self._close_failed:
                self._close_failed = True
                log.warning("An environment's close() failed: %s", located(error))
