"""One episode as a conversation: messages go in and out, and the token ids are kept."""

from collections.abc import Sequence
from dataclasses import replace

from etude.config.tables import EnvSettings
from etude.data.chat.calls import ParsedReply
from etude.data.chat.targets import with_think_tags
from etude.data.chat.template import Template
from etude.episode import Episode, Message, Task
from etude.rollouts.rollout import Speak, Waiting


class Crash(Exception):
    """The environment has failed, so the episode says nothing of the policy."""


class Dialogue:
    def __init__(self, episode: Episode, template: Template, limits: EnvSettings) -> None:
        self.episode, self._template, self._limits = episode, template, limits
        self._task, self._opening = episode.task, episode.task.opening
        self._turns = 0
        self._ids: Sequence[int] = ()  # of the policy's last turn
        self._reply: Message = {}

    def begin(self, task: Task) -> None:
        """Start from a prompt that is not the row's own. After a turn, the episode forks."""
        task = self._template.encode(task, with_reply=False)
        if (context := self._template.context) and len(task.prompt_ids) >= context:
            raise Crash(f"its prompt of {len(task.prompt_ids)} tokens fills the model's context")
        self.episode.fork(task)
        self._task, self._opening = task, task.opening

    def speak(self) -> Waiting[ParsedReply]:
        episode, start = self.episode, len(self.episode.completion_ids)
        yield Speak(self._limits.max_tokens - start)
        self._turns += 1
        self._ids = episode.completion_ids[start:]
        parsed = self._template.parse(
            self._task, self._ids, opening=self._opening, cut=episode.truncated
        )
        self._reply = parsed.message
        episode.text = self._template.decode(replace(self._task, opening=self._opening), self._ids)
        unread = episode.text if parsed.malformed else ""
        episode.annotate(messages=[parsed.message], truncated=episode.truncated, malformed=unread)
        if parsed.malformed or "tool_calls" in parsed.message:  # whose arguments are no answer
            episode.text = with_think_tags(parsed.message)
        return parsed

    def tell(self, messages: Sequence[Message]) -> bool:
        """Answer the last turn. False if a limit leaves the policy no room for another."""
        episode, context = self.episode, self._template.context
        episode.annotate(response=messages)
        bridge = self._template.bridge(self._task, self._ids, self._reply, messages)
        read = len(self._task.prompt_ids) + len(episode.branches[-1].tokens) + len(bridge.ids)
        if (
            self._turns >= self._limits.max_turns
            or len(episode.completion_ids) + len(bridge.ids) >= self._limits.max_tokens
            or (context and read >= context)
        ):
            episode.truncated = True
            return False
        episode.hear(bridge.ids, messages, bridge.opening)
        self._opening = bridge.opening
        return True
