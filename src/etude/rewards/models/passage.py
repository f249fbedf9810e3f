"""What the `logprob` reward's scorer reads: a prefix, any reasoning, then the continuation."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from etude.data.chat.replies import THINK_CLOSE, THINK_OPEN
from etude.data.read.cells import lookup
from etude.episode import Task
from etude.errors import InputError
from etude.rewards.models.scorer import prompt_text, special_text
from etude.rewards.models.settings import LogprobSettings

Ids = tuple[int, ...]
Job = tuple[Ids, Ids]  # a context, and the tokens that are scored after it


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


class Reader:
    """Turns passages into the scorer's own ids."""

    def __init__(self, tokenizer: Any, settings: LogprobSettings) -> None:
        self._tokenizer, self._special = tokenizer, special_text(tokenizer)
        self._settings = settings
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

    def jobs(self, passage: Passage, samples: Sequence[str]) -> list[list[Job]]:
        """For each sample, the job with its reasoning and, if the form needs it, that without.

        The continuation is tokenized once, so that every context is judged on the same tokens.
        """
        settings, prefix, following = self._settings, passage.prefix, passage.continuation
        ids = self._following(prefix, following)
        skipped, scored = ids[: settings.skip], ids[settings.skip :][: settings.tokens]
        baseline = []
        if settings.form != "absolute":
            baseline.append((self._context(prefix, following) + skipped, scored))
        if skipped:
            decode = self._tokenizer.decode
            following = decode([*skipped, *scored[:1]]).removeprefix(decode([*skipped]))
        thoughts = [passage.thought(sample, tags=settings.tags) for sample in samples]
        texts = [self._before(prefix, thought) + thought for thought in thoughts]
        return [[(self._context(text, following), scored), *baseline] for text in texts]

    def _context(self, text: str, following: str) -> Ids:
        return self._start + self._ids(self._before(text, following))

    def _before(self, text: str, following: str) -> str:
        touching = following and not (text[-1].isspace() or following[0].isspace())
        return f"{text} " if self._settings.space and touching else text


def _either(*tags: str) -> str:
    return "|".join(re.escape(tag.strip()) for tag in tags)


def _column(task: Task, name: str) -> str:
    """Empty if it is missing or blank."""
    value = lookup(task.columns, name)
    if not isinstance(value, str | None):
        raise InputError(f"'{name}' must be text, not {value!r:.40}.")
    return value if value and value.strip() else ""
