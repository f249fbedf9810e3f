"""One episode as a conversation: messages go in and out, and the token ids are kept."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from etude.config.tables import EnvSettings
from etude.data.chat import multiturn
from etude.data.chat.calls import ParsedReply
from etude.data.chat.replies import split_thinking
from etude.data.chat.targets import with_think_tags
from etude.data.chat.template import Template
from etude.data.chat.turns import Bridge
from etude.episode import Episode, Message, Task
from etude.rollouts.rollout import Generate, Waiting


class Crash(Exception):
    """The environment has failed, so the episode says nothing of the policy."""


class NoPolicy(Crash):
    """Thrown into a script at its first turn, where only the prompt was wanted."""


@dataclass(frozen=True)
class Spoken:
    """A turn of the policy's, with all that it takes to go on from there."""

    task: Task  # of its branch, with this turn's opening
    read: Sequence[int]
    ids: Sequence[int]
    reply: Message
    answer: str  # after the thinking, with any calls as they were written


class Conversation:
    def __init__(self, episode: Episode, template: Template, limits: EnvSettings) -> None:
        self.episode, self._template, self._limits = episode, template, limits
        self._task = episode.task  # with the opening of the next turn
        self.spoken: list[Spoken] = []

    def begin(self, task: Task, *, defuse: bool = False) -> bool:
        """Start from a prompt that is not the row's own. After a turn, the episode forks.

        With `defuse`, it may hold what tools said. False if a limit leaves no room for a turn.
        """
        template, context = self._template, self._template.context
        shown = multiturn.defused(template, task) if defuse else task
        encoded = template.encode(shown, with_reply=False, limit=context)
        if context and len(encoded.prompt_ids) >= context and not self.spoken:
            raise Crash(f"its prompt fills the model's context of {context:,} tokens")
        return self._fork(replace(task, prompt_ids=encoded.prompt_ids, opening=encoded.opening))

    def resume(self, turn: int, messages: Sequence[Message], task: Task) -> bool:
        """As `tell`, for an earlier turn, at which the episode forks. `task` is all in messages."""
        past = self.spoken[turn]
        if not (bridge := self._bridge(turn, messages)):
            return False
        ids = (*past.read, *past.ids, *bridge.ids)
        return self._fork(replace(task, prompt_ids=ids, opening=bridge.opening))

    def _bridge(self, turn: int, messages: Sequence[Message]) -> Bridge | None:
        """None for messages so long that encoding them might use up the memory."""
        past, template = self.spoken[turn], self._template
        room = template.context or self._limits.max_tokens
        if template.far_over("".join(message["content"] for message in messages), room):
            self.episode.truncated = True
            return None
        bridge = multiturn.bridge(template, past.task, past.ids, past.reply, messages)
        self.episode.annotate(turn, response=messages)
        return bridge

    def _fork(self, task: Task) -> bool:
        if not self._has_room(len(task.prompt_ids), told=0):
            return False
        self.episode.fork(task)
        self._task = task
        return True

    def _has_room(self, read: int, *, told: int) -> bool:
        context = self._template.context
        if (
            len(self.spoken) >= self._limits.max_turns
            or len(self.episode.completion_ids) + told >= self._limits.max_tokens
            or (context and read + told >= context)
        ):
            self.episode.truncated = True
            return False
        return True

    def generate(self, limit: int | None = None, stop: Sequence[str] = ()) -> Waiting[ParsedReply]:
        """A `stop` text ends the turn. It is left out of the message, but its ids stay."""
        episode, task, start = self.episode, self._task, len(self.episode.completion_ids)
        read = (*task.prompt_ids, *episode.branches[-1].of(episode.completion_ids))
        room = self._limits.max_tokens - start
        yield Generate(
            min(room, limit or room), partial(self._stops, stop, start) if stop else None
        )
        ids = episode.completion_ids[start:]
        parsed = multiturn.parse(
            self._template, task, ids, opening=task.opening, cut=episode.truncated
        )
        text = self._template.decode(task, ids)
        if excess := _from_stop(text, stop):
            content = parsed.message["content"].removesuffix(excess.rstrip()).rstrip()
            parsed = replace(parsed, message=parsed.message | {"content": content})
            text = text.removesuffix(excess)
        self.spoken.append(Spoken(task, read, ids, parsed.message, _answer(text).rstrip()))
        unread = text if parsed.malformed else ""
        episode.annotate(messages=[parsed.message], truncated=episode.truncated, malformed=unread)
        calls = parsed.malformed or "tool_calls" in parsed.message  # whose arguments are no answer
        episode.text = with_think_tags(parsed.message) if calls else text
        return parsed

    def _stops(self, stop: Sequence[str], start: int, episode: Episode) -> bool:
        # The whole turn is decoded only once its end shows a stop, which takes at most a token a
        # byte. One token more, as a decoder may drop the space before its first.
        ids, reach = episode.completion_ids, 1 + max(len(text.encode()) for text in stop)
        end = self._template.tokenizer.decode(ids[max(start, len(ids) - reach) :])
        return any(text in end for text in stop) and bool(
            _from_stop(self._template.decode(self._task, ids[start:]), stop)
        )

    def tell(self, messages: Sequence[Message]) -> bool:
        """Answer the last turn. False if a limit leaves the policy no room for another."""
        last, bridge = self.spoken[-1], self._bridge(-1, messages)
        if not (bridge and self._has_room(len(last.read) + len(last.ids), told=len(bridge.ids))):
            return False
        self.episode.append_messages(bridge.ids, messages, bridge.opening)
        self._task = replace(self._task, opening=bridge.opening)
        return True


def _answer(text: str) -> str:
    return (split_thinking(text)[1] or "").lstrip()


def _from_stop(text: str, stop: Sequence[str]) -> str:
    """A turn's end, from the first stop in its answer. Thinking is never stopped."""
    answer = _answer(text)
    return answer[min((answer.index(s) for s in stop if s in answer), default=len(answer)) :]
