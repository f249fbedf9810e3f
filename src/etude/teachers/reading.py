"""An episode as a teacher reads it: the student's own tokens, and the rest in its own template."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from etude.data.chat import multiturn
from etude.data.chat.template import Template
from etude.episode import Branch, Episode, Task
from etude.teachers.alignment import Aligner
from etude.teachers.fit import check_answers
from etude.teachers.remote import Text

log = logging.getLogger(__name__)

UNGRADED = -1


@dataclass
class BranchReading:
    """One branch. A piece is known by the number, in the episode, of its first token."""

    prompt: Sequence[int]
    ids: list[int] = field(default_factory=list)
    theirs: list[int] = field(default_factory=list)  # the piece of each of those ids
    ours: list[int] = field(default_factory=list)  # that of each of the branch's own tokens

    @property
    def text(self) -> Text:
        return tuple(self.prompt), tuple(self.ids)

    def add(self, ids: Sequence[int], length: int, piece: int = UNGRADED) -> None:
        self.ids += ids
        self.theirs += [piece] * len(ids)
        self.ours += [piece] * length

    def cut(self, room: int) -> None:
        """Keep the whole pieces within that many ids."""
        if (piece := self.theirs[room]) != UNGRADED:
            room = self.theirs.index(piece)
        del self.ids[room:], self.theirs[room:]
        kept = {*self.theirs}
        self.ours = [piece if piece in kept else UNGRADED for piece in self.ours]


class TeacherReader:
    def __init__(
        self,
        key: str,
        student: Template,
        teacher: Template,
        aligner: Aligner | None,
        swap: dict[int, int],
    ) -> None:
        """Without an `aligner` the ids are the same to both, but for those that `swap` trades."""
        self._key, self._student, self._teacher = key, student, teacher
        self._aligner, self._swap = aligner, swap
        # Then all that the student read is as the teacher would have written it.
        form = attrgetter("chat_template", "bos_token", "eos_token")
        self._alike = not (aligner or swap) and form(student.tokenizer) == form(teacher.tokenizer)
        self._checked: set[str] = set()
        self._warned = False

    def check(self, role: str) -> None:
        """Raise InputError unless the teacher can read a message of that role between two turns."""
        if not (self._alike or role in self._checked):
            check_answers(self._key, self._student, self._teacher, role)
            self._checked.add(role)

    def read(self, episodes: Sequence[Episode]) -> list[list[BranchReading]]:
        """For each episode, its branches."""
        prompts: dict[int, Sequence[int]] = {}

        def prompt(task: Task) -> Sequence[int]:
            if id(task) not in prompts:
                prompts[id(task)] = self._teacher.prompt_ids(task)
            return prompts[id(task)]

        return [[self._branch(e, b, prompt) for b in e.branches if b.tokens] for e in episodes]

    def _branch(
        self, episode: Episode, branch: Branch, prompt: Callable[[Task], Sequence[int]]
    ) -> BranchReading:
        # A fork's prompt may hold sampled ids, which its messages would not give back.
        as_it_is = self._alike and branch.tokens.start
        reading = BranchReading(branch.task.prompt_ids if as_it_is else prompt(branch.task))
        turns = {turn.tokens.start: turn for turn in episode.turns}
        for segment in [branch] if self._alike else episode.segments(branch):
            start, tokens = len(reading.ids), segment.tokens
            self._add(reading, episode.excerpt(segment), tokens)
            if tokens.stop < branch.tokens.stop:
                said, heard = turns[tokens.start].messages, turns[tokens.stop]
                self.check("tool" if heard.messages[0]["role"] == "tool" else "user")
                reply, ids = said[0] if said else {}, reading.ids[start:]
                told = multiturn.bridge(self._teacher, branch.task, ids, reply, heard.messages)
                reading.add(told.ids, len(heard.tokens))
        self._fit(reading)
        return reading

    def _add(self, reading: BranchReading, segment: Episode, tokens: range) -> None:
        if not self._aligner:
            reading.ids += [self._swap.get(i, i) for i in segment.completion_ids]
            reading.theirs += tokens
            reading.ours += tokens
            return
        start = tokens.start
        for length, ids in self._aligner.pieces(segment):
            reading.add(ids, length, start)
            start += length
        reading.add((), tokens.stop - start)  # half a character

    def _fit(self, reading: BranchReading) -> None:
        context = self._teacher.context
        if not context or len(reading.prompt) + len(reading.ids) <= context or not reading.ids:
            return
        reading.cut(max(0, context - len(reading.prompt)))
        if not self._warned:
            self._warned = True
            log.warning(
                "In the tokens of %s, a sample is longer than its context, so the end goes "
                "ungraded. Lower max_new_tokens or, with several turns, env.max_tokens.",
                self._teacher.name,
            )
