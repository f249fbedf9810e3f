"""Hindsight (arXiv 2603.12273): the teacher of a turn is shown what came of that turn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from etude.config.fields import fill
from etude.data.chat import multiturn
from etude.data.chat.template import Template
from etude.engine.attention.tree import shared_length
from etude.episode import Branch, Episode, Message, Turn
from etude.methods.sdpo.hints import Hint, spoken


@dataclass(frozen=True)
class TurnInContext:
    """A turn of the policy's, and where it stands in its episode."""

    episode: Episode
    branch: Branch
    turn: Turn
    before: Sequence[Turn]  # the policy's last turn and the answer to it; none after a prompt

    def hint(self, wording: str, feedback: str) -> Hint | None:
        text = "\n".join(message.get("content") or "" for message in self.turn.response)
        if not text.strip() and not any(self.episode.trainable[self.turn.tokens.stop :]):
            text = feedback
        if not text.strip():
            return None
        attempt = spoken(self.episode, [self.turn]) if "{attempt}" in wording else ""
        return Hint("hindsight", text, attempt)

    def messages(self, wording: str, hint: Hint) -> list[Message]:
        """What the turn answers, with the hint. Not every template lets a message be added."""
        *earlier, last = self.before[-1].messages if self.before else self.branch.task.messages
        values = {"question": last["content"], "hindsight": hint.text, "attempt": hint.attempt}
        return [*earlier, last | {"content": fill(wording, values)}]

    def prompt(self, template: Template, wording: str, hint: Hint) -> tuple[int, ...]:
        """Only what the turn answers is written anew. All before that keeps its ids."""
        task, ids = self.branch.task, self.episode.completion_ids
        if not self.before:
            messages = self.messages(wording, hint.as_text(template, task))
            hinted = template.prompt_ids(replace(task, prompt=messages, system=None, prompt_ids=()))
            if not self.branch.tokens.start:
                return hinted
            # A fork's prompt may hold sampled ids, such as thinking, that its messages lack.
            plain = template.prompt_ids(multiturn.defused(template, task))
            tail = plain[(same := shared_length(plain, hinted)) :]
            kept = task.prompt_ids[: len(task.prompt_ids) - len(tail)]
            return (*kept, *hinted[same:]) if kept + tail == task.prompt_ids else hinted
        said, reply = self.before[0].tokens, (self.before[0].messages or [{}])[0]
        messages = self.messages(wording, hint)
        bridge = multiturn.bridge(template, task, ids[said.start : said.stop], reply, messages)
        return (*task.prompt_ids, *ids[self.branch.tokens.start : said.stop], *bridge.ids)


def turns_in_context(episode: Episode) -> Iterator[TurnInContext]:
    """The turns that answer a prompt or a message. Bare tokens have no place for a hint."""
    for branch in episode.branches:
        turns = [turn for turn in episode.turns if turn.tokens.start in branch.tokens]
        for number, turn in enumerate(turns):
            before = turns[max(0, number - 2) : number]
            answers = [t.by_policy for t in before] == [True, False] and before[1].messages
            if turn.by_policy and (answers or not before):
                yield TurnInContext(episode, branch, turn, before)
