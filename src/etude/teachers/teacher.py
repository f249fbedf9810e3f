"""One teacher: local or remote, and its scores of the student's tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from etude.config.tables.models import TeacherSettings
from etude.config.unused import no_effect
from etude.data.chat.template import Template
from etude.engine.load.finder import ModelFinder
from etude.engine.load.source import Source, find_tokenizer
from etude.engine.model.forward import Model
from etude.engine.update.batch import Distribution
from etude.episode import Episode, Task
from etude.errors import InputError
from etude.objectives.divergences import with_tail
from etude.teachers.alignment import Aligner
from etude.teachers.fit import vocabulary_difference
from etude.teachers.reading import UNGRADED, BranchReading, TeacherReader
from etude.teachers.remote import TeacherServer, Text
from etude.teachers.spelling import Spelling

_Ask = Callable[[list[BranchReading]], list[Tensor]]  # a row for each of a reading's ids
Waiting = Callable[[], AbstractContextManager[None]]
_TOP_K = 20  # the most that vLLM gives unless it is told otherwise


@dataclass(frozen=True)
class Student:
    """What a teacher must fit, and how the run prompts any model."""

    template: Template
    vocabulary: int
    temperature: float
    make_template: Callable[..., Template]  # Template, with the run's options
    finder: ModelFinder


@dataclass(frozen=True)
class Grade:
    """A teacher's view of a completion, in pieces: runs of tokens that it can only grade whole."""

    logprobs: Tensor  # per token: an equal share of its piece's; the sampler's own if ungraded
    pieces: Tensor  # per token: the number of its piece's first token, or UNGRADED
    # [tokens, 2k + 1], from a server: its k likeliest ids as the student's, then their log-probs
    # and that of the rest. A token that the student lacks has −∞.
    top: Tensor | None = None

    @property
    def graded(self) -> Tensor:
        return self.pieces != UNGRADED


@dataclass(frozen=True)
class Answers:
    """What a teacher's server has said of an episode's branches, ahead of the step."""

    teacher: str
    tables: dict[Text, Tensor]


class Teacher:
    model: Model  # once loaded, unless it is remote
    waiting: Waiting  # once loaded: what its requests to a server are made within

    def __init__(self, name: str | None, settings: TeacherSettings, student: Student) -> None:
        """Loads no weights. `name` is None for `[teacher]`."""
        self.name, self._student = name, student
        self.key = key = "teacher" if name is None else f"teachers.{name}"
        self.temperature = settings.temperature or student.temperature
        self.source: Source | None = None
        self._server: TeacherServer | None = None
        self.template, size = self._connect(settings) if settings.url else self._find(settings)

        ours, theirs = student.template, self.template
        difference = vocabulary_difference(ours, theirs, student.vocabulary, size)
        self.why_aligned = difference and f"{key}.model has another vocabulary ({difference})"
        if settings.align == "bytes":
            self.why_aligned = f"{key}.align is 'bytes'"
        # Why its whole distribution cannot be compared with the student's, if it cannot.
        self.why_not_whole = f"{key} is remote" if self._server else self.why_aligned
        self.vocabulary = size if self.why_aligned else student.vocabulary
        self.top_k = 0  # how many of its likeliest tokens a server is asked for
        if settings.top_k:
            if self.why_aligned:
                raise no_effect(f"{key}.top_k", self.why_aligned)
            self.ask_for_top(settings.top_k)

        aligner = None
        self._swap: dict[int, int] = {}
        if self.why_aligned:
            spelling = Spelling("model", ours, student.vocabulary)
            aligner = Aligner(spelling, Spelling(f"{key}.model", theirs, size))
        elif theirs.end_id not in ours.stop_ids:
            # Where the teacher would stop, the student must learn its own way to stop.
            self._swap = {theirs.end_id: ours.end_id, ours.end_id: theirs.end_id}
        self.reader = TeacherReader(key, ours, theirs, aligner, self._swap)

    def _find(self, settings: TeacherSettings) -> tuple[Template, int]:
        key, student = f"{self.key}.model", self._student
        self.source = source = Source.find(key, settings.model, settings.tokenizer, student.finder)
        template = student.make_template(source.name, source.tokenizer, **source.limits)
        return template, source.vocabulary

    def _connect(self, settings: TeacherSettings) -> tuple[Template, int]:
        key, student = f"{self.key}.model", self._student
        if self.temperature != 1:
            raise InputError(
                f"{self.key} is remote, and a server gives log-probs only at temperature 1, not "
                f"{self.temperature}. Leave sample.temperature and {self.key}.temperature at 1; "
                f"to sample at another all the same, set {self.key}.temperature=1."
            )
        self._server = TeacherServer(self.key, settings)
        given = settings.model if settings.tokenizer is None else settings.tokenizer
        tokenizer = find_tokenizer(key, student.finder.locate(key, given))
        template = student.make_template(settings.model, tokenizer, context=self._server.context)
        self._server.check(template)
        return template, max(tokenizer.get_vocab().values()) + 1

    def ask_for_top(self, top_k: int) -> None:
        """Have `grades` hold the top k, if it is remote, can give them, and has no k yet."""
        if self._server and not (self.why_aligned or self.top_k):
            self.top_k = top_k or _TOP_K
            self._server.check_top(self.top_k)

    def metrics(self, name: str) -> list[str]:
        """The names that this teacher's share of a metric is logged under."""
        return [name, f"{name}/{self.name}"] if self.name else [name]

    def take(self, loaded: Model) -> None:
        """Use weights that other teachers may share, through a head of its own."""
        head = replace(loaded.head, vocabulary=self.vocabulary)
        self._unswapped = loaded.view(head=head)  # whose ids are the teacher's
        self.model = loaded.view(head=replace(head, swap=next(iter(self._swap.items()), None)))

    def _run(
        self, episodes: Sequence[Episode], ask: _Ask
    ) -> Iterator[tuple[Episode, list[BranchReading], list[Tensor]]]:
        """Each episode's readings, and a row of `ask` for each id that they hold."""
        readings = self.reader.read(episodes)
        found = iter(ask([reading for branches in readings for reading in branches if reading.ids]))
        for episode, branches in zip(episodes, readings, strict=True):
            yield episode, branches, [next(found) for reading in branches if reading.ids]

    def ask_server(self, episodes: Sequence[Episode]) -> None:
        if self._server:
            for episode, readings, found in self._run(episodes, partial(self._served, episodes)):
                texts = (reading.text for reading in readings if reading.ids)
                episode.credit.put(Answers(self.key, dict(zip(texts, found, strict=True))))

    def _served(self, episodes: Sequence[Episode], readings: list[BranchReading]) -> list[Tensor]:
        """The server is asked only for the texts that the episodes hold no answer for."""
        assert self._server
        notes = filter(None, (episode.credit.get(Answers) for episode in episodes))
        known = dict(chain(*(note.tables.items() for note in notes if note.teacher == self.key)))
        texts = [reading.text for reading in readings]
        known |= self._server.score([text for text in texts if text not in known], self.top_k)
        return [known[text] for text in texts]

    def grades(self, episodes: Sequence[Episode], temperature: float | None = None) -> list[Grade]:
        def tables(readings: list[BranchReading]) -> list[Tensor]:
            if self._server:
                with self.waiting():
                    return self._served(episodes, readings)
            lines, prompts = _lines(readings)
            found = self._unswapped.logprobs(lines, temperature or self.temperature, prompts)
            return [logprobs[:, None] for logprobs in found]

        return [self._grade(*parts) for parts in self._run(episodes, tables)]

    def _grade(self, episode: Episode, readings: list[BranchReading], found: list[Tensor]) -> Grade:
        ours, k = _joined(reading.ours for reading in readings), self.top_k
        graded, totals = ours != UNGRADED, _by_piece(readings, found, torch.zeros(0, 1 + 2 * k))
        shares = torch.tensor(episode.sampled.logprobs)
        shares[graded] = totals[ours[graded], 0] / ours[graded].bincount()[ours[graded]]
        if not k:
            return Grade(shares, ours)
        theirs, logprobs = totals[:, 1 + k :], with_tail(totals[:, 1 : 1 + k])
        # As for a local teacher, the ids that the student lacks leave the distribution.
        logprobs[:, :k].masked_fill_(lacking := theirs >= self.vocabulary, -torch.inf)
        ids = theirs.masked_fill(lacking, 0)
        for token, other in self._swap.items():
            ids[theirs == token] = other
        return Grade(shares, ours, torch.cat([ids, logprobs.log_softmax(-1)], -1))

    def hidden_states(self, episodes: Sequence[Episode]) -> list[Tensor]:
        """One for each of the student's tokens, which is 0 where that is not graded."""
        model = self._whole()
        states = self._run(episodes, lambda readings: model.hidden_states(*_lines(readings)))
        return [_by_piece(readings, found, self._no_state()[:0]) for _, readings, found in states]

    def distribution(self, temperature: float | None = None) -> Distribution:
        return Distribution(self._whole().head, self._states, temperature or self.temperature)

    def _states(self, episode: Episode) -> Tensor:
        """Zeros for the episodes of teachers that have none, which may share a micro-batch."""
        held = episode.credit.teacher_hidden
        return self._no_state().expand(len(episode.completion_ids), -1) if held is None else held

    def _no_state(self) -> Tensor:
        return torch.zeros(1, self.model.width, dtype=self.model.hardware.dtype)

    def _whole(self) -> Model:
        if self.why_not_whole:
            raise InputError(
                f"{self.why_not_whole}, so it has only logprobs(), and no hidden states or "
                "distribution. Use a local teacher with the student's tokenizer."
            )
        return self.model


def _joined(lists: Iterable[list[int]]) -> Tensor:
    return torch.tensor([*chain(*lists)], dtype=torch.long)


def _lines(readings: list[BranchReading]) -> tuple[list[Episode], list[Sequence[int]]]:
    lines = [Episode(Task(""), completion_ids=reading.ids) for reading in readings]
    return lines, [reading.prompt for reading in readings]


def _by_piece(readings: list[BranchReading], found: list[Tensor], empty: Tensor) -> Tensor:
    """For each of the student's tokens, the sum of the rows of the piece that it starts, or 0."""
    theirs, length = _joined(r.theirs for r in readings), sum(len(r.ours) for r in readings)
    if len(found) == 1 and theirs.equal(torch.arange(length)):
        return found[0]
    read, totals = theirs != UNGRADED, empty.new_zeros(length, empty.shape[1])
    return totals.index_add_(0, theirs[read], torch.cat([empty, *found])[read])
