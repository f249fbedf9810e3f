"""What the `logprob` reward's scorer reads: a prefix, any reasoning, then the continuation."""

import re
from dataclasses import dataclass
from typing import Any

from etude.data.chat.replies import THINK_CLOSE, THINK_OPEN
from etude.episode import Task
from etude.errors import InputError
from etude.rewards.models.scorer import prompt_text, special_text

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Passage:
    """A row's text. The columns for its tags have fairseq2's names."""

    prefix: str
    continuation: str
    start: str
    end: str
    opened: str  # the start tag as the prompt ends with it, if it does

    @classmethod
    def of(cls, task: Task) -> "Passage":
        start = _column(task, "reason_start_wrap") or THINK_OPEN
        end = _column(task, "reason_end_wrap") or THINK_CLOSE
        prompt = prompt_text(task)
        tag = re.search(rf"(?:{re.escape(start)}| ?{re.escape(start.strip())}\s*)\Z", prompt)
        opened = tag[0] if tag else ""
        # Never the `completion` column itself: in `etude grade`, that is the sample.
        continuation = _column(task, "continuation") or (task.reply or {}).get("content", "")
        return cls(prompt.removesuffix(opened), continuation, start, end, opened)

    def thought(self, sample: str, *, tags: bool) -> str:
        """A sample's reasoning: up to its first closing tag, or else all of it."""
        reasoning = re.split(_either(self.end, THINK_CLOSE), sample, maxsplit=1)[0]
        gap = ""
        if opening := re.match(rf"(\s*)(?:{_either(self.start, THINK_OPEN)})", reasoning):
            gap, reasoning = opening[1], reasoning[opening.end() :]
        if not tags:
            return gap + reasoning
        return (self.opened or gap + self.start) + reasoning + self.end


@dataclass(frozen=True)
class Target:
    """The continuation's ids, fixed once, so that every context is judged on the same tokens."""

    skipped: Ids
    scored: Ids
    first: str  # the character that `scored` starts with


class Reader:
    """Turns passages into the scorer's own ids."""

    def __init__(self, tokenizer: Any, *, skip: int, tokens: int, space: bool) -> None:
        self._tokenizer, self._special = tokenizer, special_text(tokenizer)
        self._skip, self._tokens, self._space = skip, tokens, space
        # Its BOS, if it adds one, but not an end token, which would stand before the continuation.
        usual = self._special.encode("a", bos=True)
        self._start = tuple(usual[: usual.index(self._ids("a")[0])])

    def _ids(self, text: str) -> Ids:
        return tuple(self._special.encode(self._special.escape(text)))

    def _following(self, before: str, text: str) -> Ids:
        """Ids that spell exactly `text`. Alone, SentencePiece would put a space in front of it."""
        for anchor in (before, "\n"):
            lead, joint = self._ids(anchor), self._ids(anchor + text)
            if joint[: len(lead)] == lead:  # no token spans the junction
                return joint[len(lead) :]
        return self._ids(text)

    def target(self, passage: Passage) -> Target:
        ids = self._following(passage.prefix, passage.continuation)
        skipped, scored = ids[: self._skip], ids[self._skip :][: self._tokens]
        text = passage.continuation
        if skipped:
            decode = self._tokenizer.decode
            text = decode([*skipped, *scored[:1]]).removeprefix(decode([*skipped]))
        return Target(skipped, scored, text[:1])

    def without_reasoning(self, passage: Passage, target: Target) -> Ids:
        return self._context(passage.prefix, passage.continuation) + target.skipped

    def with_reasoning(self, passage: Passage, target: Target, thought: str) -> Ids:
        return self._context(self._before(passage.prefix, thought) + thought, target.first)

    def _context(self, text: str, following: str) -> Ids:
        return self._start + self._ids(self._before(text, following))

    def _before(self, text: str, following: str) -> str:
        touching = following and not (text[-1].isspace() or following[0].isspace())
        return f"{text} " if self._space and touching else text


def _either(*tags: str) -> str:
    return "|".join(re.escape(tag.strip()) for tag in tags)


def _column(task: Task, name: str) -> str:
    """Empty if it is missing or blank."""
    value = next((v for key, v in task.columns.items() if key.strip().lower() == name), None)
    if not isinstance(value, str | None):
        raise InputError(f"'{name}' must be text, not {value!r:.40}.")
    return value if value and value.strip() else ""
