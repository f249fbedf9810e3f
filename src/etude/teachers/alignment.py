"""The student's tokens in another vocabulary, with both cut at the byte offsets that they share."""

import codecs
from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import NamedTuple

from etude.episode import Episode
from etude.teachers.spelling import Spelling, Token


class Piece(NamedTuple):
    """The next `length` of the student's tokens, and the teacher's ids for the same bytes."""

    length: int
    ids: list[int]


def _cut(*sequences: list[Token]) -> Iterator[tuple[int, list[list[Token]]]]:
    """Each sequence's tokens between two cuts that all have, and the bytes that then remain.

    Offsets count from the end, as one sequence may start with a space that another lacks.
    """
    cuts = []
    for tokens in sequences:
        ends = [*accumulate(token.width for token in tokens)]
        cuts.append({ends[-1] - end: count for count, end in enumerate(ends, 1)})
    starts = [0] * len(sequences)
    for left in sorted(set(cuts[0]).intersection(*cuts), reverse=True):
        ends = [counts[left] for counts in cuts]
        yield left, [all_[a:b] for all_, a, b in zip(sequences, starts, ends, strict=True)]
        starts = ends


class Aligner:
    def __init__(self, student: Spelling, teacher: Spelling) -> None:
        self._student, self._teacher = student, teacher
        chat = student.template.chat and teacher.template.chat
        self._leads = (student.lead(), teacher.lead()) if chat else (b"", b"")
        self._same_tokens = student.by_bytes.keys() == teacher.by_bytes.keys()
        stops = {student.names.get(i) for i in student.template.stop_ids}
        self._same_end = teacher.names.get(teacher.template.end_id) in stops

    def pieces(self, episode: Episode) -> list[Piece]:
        """They cover the completion, except for a character that its end cuts off."""
        ids, pieces, start = episode.completion_ids, [], 0
        trainable = episode.trainable or [True] * len(ids)
        # No piece holds both a trainable token and one that is not.
        kinds = [(i in self._student.bytes, flag) for i, flag in zip(ids, trainable, strict=True)]
        for (is_text, _), run in groupby(kinds):
            stop = start + len([*run])
            if is_text:
                first = start == 0 and not episode.task.opening
                pieces += self._text(ids[start:stop], first, last=stop == len(ids))
            else:
                pieces += [Piece(1, self._control(i)) for i in ids[start:stop]]
            start = stop
        return pieces

    def _text(self, ids: list[int], first: bool, last: bool) -> list[Piece]:
        student, (our_lead, lead) = self._student, self._leads
        sampled, data = student.tokens(ids), b"".join(student.bytes[i] for i in ids)
        leads = first and data.startswith(our_lead) and data != our_lead
        written = self._teacher.write(lead + data.removeprefix(our_lead) if leads else data)
        read: list[Token] = []
        for _, (ours, usual, theirs) in _cut(sampled, student.write(data), written):
            # An unusual split is shown as it is. Graded as the usual one, which is far likelier,
            # it would get a large advantage, and the student would learn to split its words.
            read += theirs if ours == usual else [t for each in ours for t in self._alone(each.id)]
        # Under other tokens, half a character's probability says nothing of the whole one's.
        unfinished = _unfinished(data) if last and not self._same_tokens else 0
        whole = [pair for left, pair in _cut(sampled, read) if left >= unfinished]
        return [Piece(len(ours), [token.id for token in theirs]) for ours, theirs in whole]

    def _alone(self, token: int) -> list[Token]:
        teacher, data = self._teacher, self._student.bytes[token]
        for other in (teacher.ids.get(self._student.names[token]), teacher.by_bytes.get(data)):
            if other is not None and teacher.bytes.get(other) == data:
                return teacher.tokens([other])
        return teacher.write(data)

    def _control(self, token: int) -> list[int]:
        """Its namesake, unless that would teach stopping with a token that does not stop."""
        teacher, name = self._teacher, self._student.names.get(token, "\ufffd")
        namesake, end = teacher.ids.get(name), teacher.template.end_id
        if token in self._student.template.stop_ids:
            return [namesake if self._same_end and namesake is not None else end]
        if namesake is None or namesake == end:
            return [other.id for other in teacher.write(name.encode())]
        return [namesake]


def _unfinished(data: bytes) -> int:
    """The number of bytes at the end that only start a character."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(data[-3:])
    return len(decoder.getstate()[0])
