"""One teacher: it reads each prompt through its own template, then the student's tokens."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from etude.config.tables import TeacherSettings
from etude.data.chat.template import Template
from etude.engine import ranks
from etude.engine.load.location import model_location
from etude.engine.load.source import Source, find_tokenizer
from etude.engine.model.forward import Model
from etude.engine.update.batch import Distribution
from etude.episode import Episode
from etude.errors import InputError
from etude.system.signals import abandonable
from etude.teachers.alignment import Aligner, Piece
from etude.teachers.fit import vocabulary_difference
from etude.teachers.remote import TeacherServer
from etude.teachers.spelling import Spelling

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Student:
    """What a teacher must fit, and how the run prompts any model."""

    template: Template
    vocabulary: int
    temperature: float
    make_template: Callable[..., Template]  # Template, with the run's options


@dataclass(frozen=True)
class Grade:
    """A teacher's view of a completion, in pieces: runs of tokens that it can only grade whole."""

    logprobs: Tensor  # per token: an equal share of its piece's; the sampler's own if ungraded
    pieces: Tensor  # each graded token's piece, counted from 0; the last tokens may have none


class Teacher:
    model: Model  # once loaded, unless it is remote

    def __init__(self, name: str | None, settings: TeacherSettings, student: Student) -> None:
        """Loads no weights. `name` is None for `[teacher]`."""
        self.name, self._student = name, student
        self.key = key = "teacher" if name is None else f"teachers.{name}"
        self.temperature = settings.temperature or student.temperature
        self.source: Source | None = None
        self._server: TeacherServer | None = None
        self._warned_of_context = False
        self.template, size = self._connect(settings) if settings.url else self._find(settings)

        own, theirs = student.template, self.template
        difference = vocabulary_difference(own, theirs, student.vocabulary, size)
        self.why_aligned = difference and f"{key}.model has another vocabulary ({difference})"
        if settings.align == "bytes":
            self.why_aligned = f"{key}.align is 'bytes'"
        # Why its whole distribution cannot be compared with the student's, if it cannot.
        self.why_sampled = f"{key} is remote" if self._server else self.why_aligned
        self.vocabulary = size if self.why_aligned else student.vocabulary

        self._aligner: Aligner | None = None
        self._swap: dict[int, int] = {}
        if self.why_aligned:
            ours = Spelling("model", own, student.vocabulary)
            self._aligner = Aligner(ours, Spelling(f"{key}.model", theirs, size))
        elif theirs.end_id not in own.stop_ids:
            # Where the teacher would stop, the student must learn its own way to stop.
            self._swap = {theirs.end_id: own.end_id, own.end_id: theirs.end_id}
            ends = own.tokenizer.convert_ids_to_tokens([*self._swap])
            log.warning("The teacher's end token %s is taught as the student's %s.", *ends)

    def _find(self, settings: TeacherSettings) -> tuple[Template, int]:
        key, student = f"{self.key}.model", self._student
        places = (model_location(key, given) for given in (settings.model, settings.tokenizer))
        self.source = source = Source.find(key, *places)
        limits = {"end_ids": source.end_ids, "context": source.context}
        return student.make_template(source.name, source.tokenizer, **limits), source.vocabulary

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
        tokenizer = find_tokenizer(key, model_location(key, given))
        template = student.make_template(settings.model, tokenizer, context=self._server.context)
        self._server.check(template)
        return template, max(tokenizer.get_vocab().values()) + 1

    def metrics(self, name: str) -> list[str]:
        """The names that this teacher's share of a metric is logged under."""
        return [name, f"{name}/{self.name}"] if self.name else [name]

    def take(self, loaded: Model) -> None:
        """Use weights that other teachers may share, through a head of its own."""
        self.model = copy.copy(loaded)
        self.model.head = replace(loaded.head, vocabulary=self.vocabulary)
        if self._swap:
            self.model.map_end_token(*self._swap)

    def _prompts(self, episodes: Sequence[Episode]) -> list[tuple[int, ...]]:
        tasks = {id(episode.task): episode.task for episode in episodes}
        prompts = {key: self.template.prompt_ids(task) for key, task in tasks.items()}
        return [prompts[id(episode.task)] for episode in episodes]

    def grades(self, episodes: Sequence[Episode], temperature: float | None = None) -> list[Grade]:
        prompts, temperature = self._prompts(episodes), temperature or self.temperature
        if not self.why_sampled:
            found = self.model.logprobs(episodes, temperature, prompts)
            return [Grade(logprobs, torch.arange(len(logprobs))) for logprobs in found]
        cuts = [self._pieces(e, len(prompt)) for e, prompt in zip(episodes, prompts, strict=True)]
        read = [[token for piece in pieces for token in piece.ids] for pieces in cuts]
        if self._server:
            with ranks.together(), abandonable():
                found = self._server.logprobs(prompts, read)
        else:
            copies = [replace(e, completion_ids=ids) for e, ids in zip(episodes, read, strict=True)]
            found = self.model.logprobs(copies, temperature, prompts)
        return [_grade(*parts) for parts in zip(episodes, cuts, found, strict=True)]

    def _pieces(self, episode: Episode, prompt: int) -> list[Piece]:
        """As many as fit in the teacher's context."""
        if self._aligner:
            pieces = self._aligner.pieces(episode)
        else:
            pieces = [Piece(1, [self._swap.get(i, i)]) for i in episode.completion_ids]
        context, ends = self.template.context, accumulate(len(piece.ids) for piece in pieces)
        fitting = sum(not context or prompt + end <= context for end in ends)
        if fitting < len(pieces) and not self._warned_of_context:
            self._warned_of_context = True
            log.warning(
                "In the tokens of %s, a sample is longer than its context, so the end goes "
                "ungraded. Lower max_new_tokens.",
                self.template.name,
            )
        return pieces[:fitting]

    def hidden_states(self, episodes: Sequence[Episode]) -> list[Tensor]:
        return self._whole().hidden_states(episodes, self._prompts(episodes))

    def distribution(self, temperature: float | None = None) -> Distribution:
        return Distribution(self._whole().head, _teacher_hidden, temperature or self.temperature)

    def _whole(self) -> Model:
        if self.why_sampled:
            raise InputError(
                f"{self.why_sampled}, so it has only logprobs(), and no hidden states or "
                "distribution. Use a local teacher with the student's tokenizer."
            )
        return self.model


def _grade(episode: Episode, pieces: list[Piece], logprobs: Tensor) -> Grade:
    ours = torch.tensor([piece.length for piece in pieces], dtype=torch.long)
    theirs = torch.tensor([len(piece.ids) for piece in pieces], dtype=torch.long)
    totals = torch.zeros(len(pieces)).index_add(0, torch.repeat_interleave(theirs), logprobs)
    numbers = torch.repeat_interleave(ours)
    ungraded = torch.tensor(episode.sampler_logprobs[len(numbers) :])
    return Grade(torch.cat([(totals / ours)[numbers], ungraded]), numbers)


def _teacher_hidden(episode: Episode) -> Tensor | None:
    return episode.teacher_hidden
