"""The user's agent runs the episode, and each of its requests becomes a turn of the policy's."""

import copy
import inspect
import threading
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from etude.config.tables import EnvSettings
from etude.data.chat import multiturn
from etude.data.chat.calls import tool_name
from etude.data.chat.template import Template
from etude.data.read.cells import ANY_COLUMN
from etude.engine.decode.draw import Sampling
from etude.episode import Episode, Score, Task
from etude.errors import InputError
from etude.rewards.environment import Unfinished
from etude.rollouts.agent.history import History
from etude.rollouts.agent.inbox import Inbox, Ticket
from etude.rollouts.agent.request import Question, Refusal
from etude.rollouts.agent.response import Answer
from etude.rollouts.agent.warnings import AgentNotes
from etude.rollouts.env.base import Interactive
from etude.rollouts.env.caller import Caller
from etude.rollouts.env.conversation import Conversation, Crash, NoPolicy, Spoken
from etude.rollouts.env.spec import read_reward
from etude.rollouts.rollout import Script, Waiting
from etude.rollouts.user_code import user_object
from etude.system.plugins import located

if TYPE_CHECKING:
    from etude.rollouts.agent.server import AgentServer

_PLAIN_AGENTS = 256  # in play at once, as each holds a thread from its start to its end
_LIMITS = "env.max_turns, env.max_tokens or the model's context"
_OWN_CLIENT = (
    "Make a client in each episode, with the base_url and the api_key that the agent is called "
    "with, and keep neither in a global variable"
)


class AgentRollout(Interactive):
    makes_prompts = scores = True

    def __init__(self, settings: EnvSettings, template: Template) -> None:
        super().__init__(settings, template)
        self._agent = user_object("env.agent", settings.agent)
        try:
            inspect.signature(self._agent).bind({}, "", "")
        except (TypeError, ValueError):
            raise InputError(
                "env.agent must take three arguments: row, base_url, api_key."
            ) from None
        multiturn.check_turns(template)
        if not inspect.iscoroutinefunction(self._agent):
            self.concurrency = self.concurrency or _PLAIN_AGENTS
        self._notes = AgentNotes()
        self._call_ids: set[str] = set()  # given out since the last scoring

    def columns_read(self) -> Collection[str]:
        return ANY_COLUMN, "episode"

    def metrics(self, episode: Episode) -> dict[str, float]:
        return super().metrics(episode) | {"env/forks": len(episode.branches) - 1}

    def release(self) -> None:
        self._call_ids.clear()

    @cached_property
    def _server(self) -> "AgentServer":
        from etude.rollouts.agent.server import AgentServer  # FastAPI is slow to import

        return self.cleanup.enter_context(closing(AgentServer(self._notes.refused)))

    def converse(self, conversation: Conversation, sampling: Sampling) -> Script:
        inbox, row = Inbox(), _row(conversation.episode.task)
        with self._server.admitting(inbox) as key, closing(Caller(self.pool)) as caller:
            agent = caller.start(partial(self._agent, row, self._server.base_url, key), None)
            agent.add_done_callback(lambda _: inbox.ring())
            try:
                if overlong := (yield from self._serve(conversation, sampling, inbox, agent)):
                    why = f"The episode has reached {_LIMITS}. Return its score."
                    inbox.close(Refusal(why, code="episode_limit"))
                    yield from self._next(inbox, agent)
                conversation.episode.interaction.outcome = self._outcome(
                    conversation, agent, overlong=overlong
                )
            except NoPolicy as stop:  # the agent may have things to tidy up
                inbox.close(Refusal(str(stop)))
                yield from self._next(inbox, agent)
                raise
            finally:
                agent.cancel()

    def _next(self, inbox: Inbox, agent: Future[Any]) -> Waiting[Ticket | None]:
        """The next request. None if the agent has ended, or is silent for too long."""
        late = threading.Event()

        def give_up() -> None:
            late.set()
            inbox.ring()

        timer = self.pool.clock.after(self.settings.timeout, give_up)
        try:
            while True:
                bell = inbox.bell()
                if agent.done() or inbox.first() or late.is_set():
                    inbox.ring()
                yield bell  # even so, or lockstep would depend on how quick the agent was
                if agent.done():
                    return None
                if (ticket := inbox.first()) or late.is_set():
                    return ticket
        finally:
            timer.cancel()

    def _serve(
        self, conversation: Conversation, sampling: Sampling, inbox: Inbox, agent: Future[Any]
    ) -> Waiting[bool]:
        """Answer requests, one at a time. Returns whether one of them passed a limit."""
        history, task, refused = History(), conversation.episode.task, 0
        while ticket := (yield from self._next(inbox, agent)):
            question = ticket.question
            try:
                if not self._pose(conversation, history, task, question):
                    return True
            except InputError as error:
                ticket.reply.set_result(refusal := Refusal(str(error), "messages"))
                self._notes.refused(refusal)
                if (refused := refused + 1) > self.settings.max_turns:
                    raise Crash(f"the agent goes on sending what is refused. {error}") from None
                continue
            answer = yield from _answer(conversation, question, sampling)
            history.add(question, answer)
            self._call_ids.update(answer.call_ids)
            self._notes.overridden(question, sampling)
            self._notes.models(history.models)
            if self.lockstep and len(inbox.waiting()) > 1:
                self._notes.once(
                    "order",
                    "The agent sends several requests at once. They are answered in the order in "
                    "which they arrive, so env.lockstep cannot make this run repeatable.",
                )
            ticket.reply.set_result(answer)
        return False

    def _pose(
        self, conversation: Conversation, history: History, row: Task, question: Question
    ) -> bool:
        """Put the request before the policy. False if a limit leaves no room for the reply."""
        if (question.call_ids & self._call_ids) - history.call_ids:
            raise InputError(f"The request has another episode's tool calls. {_OWN_CLIENT}.")
        if question.tools and self._tools_fault:
            raise InputError(self._tools_fault)
        task = replace(row, prompt=question.messages, tools=question.tools, prompt_ids=())
        if past := history.continued(question):
            system = any(message["role"] in ("system", "developer") for message in past.messages)
            if not past.intact or (system and not self._takes_later_system):
                conversation.episode.annotate(past.turn, response=past.messages)
            elif past.turn == len(conversation.spoken) - 1:
                return conversation.tell(past.messages)
            else:
                return conversation.resume(past.turn, past.messages, task)
        return conversation.begin(task, defuse=True)

    @cached_property
    def _tools_fault(self) -> str:
        try:
            multiturn.check_tools(self.template)
        except InputError as error:
            return str(error)
        if note := self.template.tool_format_note():
            self._notes.once("format", note)
        return ""

    @cached_property
    def _takes_later_system(self) -> bool:
        """Other templates move a system message to the top, which rewrites the history."""
        try:
            multiturn.check_turns(self.template, "system")
        except InputError:
            return False
        return True

    def _outcome(self, conversation: Conversation, agent: Future[Any], *, overlong: bool) -> Score:
        value, fault = None, ""
        if not agent.done():
            conversation.episode.interaction.counts["timeouts"] += 1
            fault = f"the agent was silent for {self.settings.timeout:g} seconds (env.timeout)"
            if inspect.iscoroutinefunction(self._agent):
                fault += ". A call that blocks in an async agent holds up every episode"
        elif error := agent.exception():
            fault = f"the agent failed: {located(error)}"
        else:
            value = read_reward("the agent", agent.result())
        if overlong and value is None:
            # With no score it would leave training, and nothing would teach the policy to finish.
            return Unfinished(0.0, "The episode reached its limit before it was finished.")
        if (
            fault
            and agent.done()
            and conversation.spoken
            and _unknown_calls(conversation.spoken[-1])
        ):
            why = "The agent raised an error when the policy called a tool that does not exist"
            self._notes.once("unknown", f"{why}, which counts against the policy: {fault}")
            return Unfinished(0.0, "The last turn calls a tool that does not exist.")
        if fault:
            raise Crash(fault)
        if not conversation.spoken:
            raise Crash(f"the agent returned without a reply from the policy. {_OWN_CLIENT}")
        return Score(value)


def _row(task: Task) -> dict[str, Any]:
    """With the prompt and the tools under those names, whichever columns held them."""
    found = {key: value for key in ("prompt", "tools") if (value := getattr(task, key))}
    return copy.deepcopy({**found, **task.columns})


def _unknown_calls(turn: Spoken) -> int:
    offered = {*map(tool_name, turn.task.tools or ())}
    return sum(tool_name(call) not in offered for call in turn.reply.get("tool_calls", ()))


def _answer(conversation: Conversation, question: Question, sampling: Sampling) -> Waiting[Answer]:
    reply = yield from conversation.generate(question.limit, question.stop)
    episode, turn, message = conversation.episode, conversation.spoken[-1], reply.message
    calls, faults = len(message.get("tool_calls", ())), len(reply.malformed)
    # The same in every run, in case an agent shows them to the policy.
    stem = "_".join(map(str, ("call", *sampling.key(episode), len(conversation.spoken))))
    episode.interaction.counts.update(
        calls=calls + faults, failed_calls=faults + _unknown_calls(turn)
    )
    if faults and not calls:  # so that the agent can see what went wrong
        message = message | {"content": turn.answer}
    ids = [f"{stem}_{number}" for number in range(calls)]
    return Answer(message, ids, episode.truncated, len(turn.read), len(turn.ids))
