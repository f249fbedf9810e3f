"""One teacher: local or remote, and its scores of the student's tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from etude.config.tables.models import TeacherSettings
from etude.data.chat.template import Template
from etude.engine.load.finder import ModelFinder
from etude.engine.load.source import Source, find_tokenizer
from etude.engine.model.forward import Model
from etude.engine.update.batch import Distribution
from etude.episode import Episode, Task
from etude.errors import InputError
from etude.teachers.alignment import Aligner
from etude.teachers.fit import vocabulary_difference
from etude.teachers.reading import UNGRADED, BranchReading, TeacherReader
from etude.teachers.remote import TeacherServer
from etude.teachers.spelling import Spelling

_Ask = Callable[[list[Episode], list[Sequence[int]]], list[Tensor]]  # completions, after prompts
Waiting = Callable[[], AbstractContextManager[None]]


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

    @property
    def graded(self) -> Tensor:
        return self.pieces != UNGRADED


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
        self.why_sampled = f"{key} is remote" if self._server else self.why_aligned
        self.vocabulary = size if self.why_aligned else student.vocabulary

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
        due = [reading for branches in readings for reading in branches if reading.ids]
        lines = [Episode(Task(""), completion_ids=reading.ids) for reading in due]
        found = iter(ask(lines, [reading.prompt for reading in due]))
        for episode, branches in zip(episodes, readings, strict=True):
            yield episode, branches, [next(found) for reading in branches if reading.ids]

    def grades(self, episodes: Sequence[Episode], temperature: float | None = None) -> list[Grade]:
        def logprobs(lines: list[Episode], prompts: list[Sequence[int]]) -> list[Tensor]:
            if not self._server:
                return self._unswapped.logprobs(lines, temperature or self.temperature, prompts)
            with self.waiting():
                return self._server.logprobs(prompts, [line.completion_ids for line in lines])

        return [_grade(*parts) for parts in self._run(episodes, logprobs)]

    def hidden_states(self, episodes: Sequence[Episode]) -> list[Tensor]:
        """One for each of the student's tokens, which is 0 where that is not graded."""
        model, results = self._whole(), []
        for episode, readings, found in self._run(episodes, model.hidden_states):
            theirs, length = _joined(r.theirs for r in readings), len(episode.completion_ids)
            if len(found) == 1 and theirs.equal(torch.arange(length)):
                results.append(found[0])
                continue
            results.append(states := torch.zeros(length, model.width, dtype=model.hardware.dtype))
            if found:
                states[theirs[theirs != UNGRADED]] = torch.cat(found)[theirs != UNGRADED]
        return results

    def distribution(self, temperature: float | None = None) -> Distribution:
        return Distribution(self._whole().head, _teacher_hidden, temperature or self.temperature)

    def _whole(self) -> Model:
        if self.why_sampled:
            raise InputError(
                f"{self.why_sampled}, so it has only logprobs(), and no hidden states or "
                "distribution. Use a local teacher with the student's tokenizer."
            )
        return self.model


def _joined(lists: Iterable[list[int]]) -> Tensor:
    return torch.tensor([*chain(*lists)], dtype=torch.long)


def _grade(episode: Episode, readings: list[BranchReading], found: list[Tensor]) -> Grade:
    ours, theirs = _joined(r.ours for r in readings), _joined(r.theirs for r in readings)
    graded, read = ours != UNGRADED, theirs != UNGRADED
    logprobs = torch.cat([torch.zeros(0), *found])[read]
    totals = torch.zeros(len(ours)).index_add(0, theirs[read], logprobs)
    shares = torch.tensor(episode.sampled.logprobs)
    shares[graded] = totals[ours[graded]] / ours[graded].bincount()[ours[graded]]
    return Grade(shares, ours)


def _teacher_hidden(episode: Episode) -> Tensor | None:
    return episode.credit.teacher_hidden
