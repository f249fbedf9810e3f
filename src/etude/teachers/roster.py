"""A run's teachers as one: each episode goes to the teacher of its task's source."""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from etude.config.tables.top import Settings
from etude.config.unused import no_effect
from etude.data.chat.template import Template
from etude.engine.device.memory import ModelSize
from etude.engine.load.source import Source
from etude.engine.model.forward import Model
from etude.engine.update.batch import Batch, ByEpisode
from etude.episode import Episode, Task
from etude.errors import InputError, did_you_mean
from etude.teachers.fit import check_thinking
from etude.teachers.teacher import Student, Teacher, Waiting

T = TypeVar("T")


class Teachers:
    def __init__(self, settings: Settings, student: Student) -> None:
        """Finds and checks each teacher, and loads no weights."""
        self._student, self._env = student, settings.env
        # In order of name, so that the order of a config's tables changes nothing.
        named = sorted(settings.teachers.items())
        self._all = [Teacher(name, table, student) for name, table in named]
        self._claims = {source: n for n, (_, t) in enumerate(named) for source in t.sources}
        self._fallback = None if settings.teacher.model is None else len(named)
        if self._fallback is not None:
            self._all.append(Teacher(None, settings.teacher, student))
        self.examples: dict[Teacher, Task] = {}  # the first row of each

    def __iter__(self) -> Iterator[Teacher]:
        return iter(self._all)

    def of(self, task: Task) -> Teacher:
        return self._all[self._number(task)]

    def _number(self, task: Task) -> int:
        number = self._claims.get(task.source or "", self._fallback)
        if number is not None:
            return number
        problem = "the row has no source (its data set's name in a mix, or its data_source)"
        if task.source:
            problem = f"no teacher takes the source '{task.source}'"
        raise InputError(
            f"{task.origin}: {problem}. The teachers' sources are {sorted(self._claims)}. Give "
            "the row one of those, add to a teacher's sources, or set teacher.model for the rest."
        )

    def admit(self, task: Task) -> Template:
        """The template of a row's teacher. Shown every row, as the data is read."""
        teacher = self.of(task)
        if task.images and not teacher.template.images:
            raise InputError(
                f"{task.origin}: the row has an image, which {teacher.key}.model cannot see. Use a "
                "local image-text model that has its processor files."
            )
        if teacher not in self.examples:
            self.examples[teacher] = task
            check_thinking(self._student.template, teacher.template, task)
        if self._env.active and task.tools:
            teacher.reader.check("tool")
        if self._env.kind in ("gym", "agent"):
            teacher.reader.check("user")
        return teacher.template

    def check_sources(self, sources: Collection[str | None]) -> None:
        """A misspelt source would hand its rows to `[teacher]` unseen."""
        for source, number in self._claims.items():
            if source not in sources:
                hint = did_you_mean(source, filter(None, sources))
                raise InputError(
                    f"{self._all[number].key}: no row has the source '{source}'. "
                    + (hint or "A source is a data set's name in a mix, or a row's data_source.")
                )
        if len(self.examples) < len(self._all):
            why = "every row has a teacher in [teachers]"
            raise no_effect("teacher.model", why, "Remove [teacher].")

    def notes(self) -> list[str]:
        reasons = filter(None, (teacher.why_aligned for teacher in self))
        return [f"{why}, so its tokens are aligned with the student's by bytes." for why in reasons]

    def _local(self) -> list[tuple[Source, list[Teacher]]]:
        """Each model whose weights are loaded here, with the teachers that name it."""
        models: dict[object, tuple[Source, list[Teacher]]] = {}
        for teacher in self:
            if source := teacher.source:
                given = source.model
                place = Path(given).resolve() if isinstance(given, str) else id(given)
                models.setdefault(place, (source, []))[1].append(teacher)
        return [*models.values()]

    def sizes(self) -> list[ModelSize]:
        return [ModelSize.of(source.skeleton()) for source, _ in self._local()]

    def load(self, load: Callable[..., Model], waiting: Waiting) -> None:
        """The run supplies both the local models and the way to wait for a server."""
        for teacher in self:
            teacher.waiting = waiting
        for source, teachers in self._local():
            model = load(source, vocabulary=teachers[0].vocabulary)
            for teacher in teachers:
                teacher.take(model)

    def share_out(self, episodes: Sequence[Episode]) -> list[tuple[Teacher, list[Episode]]]:
        """Every teacher, with or without episodes, as sharded ones work in step across ranks."""
        return [(one, [e for e in episodes if self.of(e.task) is one]) for one in self]

    def _each(
        self, episodes: Sequence[Episode], ask: Callable[[Teacher, list[Episode]], list[T]]
    ) -> list[T]:
        answers: dict[Episode, T] = {}
        for teacher, share in self.share_out(episodes):
            answers.update(zip(share, ask(teacher, share), strict=True))
        return [answers[episode] for episode in episodes]

    def ask_servers(self, episodes: Sequence[Episode]) -> None:
        """Leave remote teachers' answers on the episodes, so that grading need not wait for them.

        It uses no collective, local model or metric, so any thread may call it at any time.
        """
        for teacher, share in self.share_out(episodes):
            teacher.ask_server(share)

    def logprobs(self, episodes: Sequence[Episode]) -> list[Tensor]:
        return [grade.logprobs for grade in self._each(episodes, Teacher.grades)]

    def hidden_states(self, episodes: Sequence[Episode]) -> list[Tensor]:
        return self._each(episodes, Teacher.hidden_states)

    def distribution(self, temperature: float | None = None) -> ByEpisode:
        """For `Batch.over_vocabulary`, once episodes hold `hidden_states` as `teacher_hidden`.

        It means nothing for the episodes of a teacher that has no whole distribution.
        """
        whole = min(self, key=lambda one: bool(one.why_not_whole))
        options = ((whole if one.why_not_whole else one).distribution(temperature) for one in self)
        return ByEpisode(tuple(options), self._number_of)

    def log(self, batch: Batch, name: str, values: Tensor) -> None:
        """`batch.log`, and each named teacher's mean apart."""
        batch.log(name, values)
        for number in {*map(self._number_of, batch.episodes)}:
            for apart in self._all[number].metrics(name)[1:]:
                batch.log(apart, values[batch.gather(self._number_of) == number])

    def _number_of(self, episode: Episode) -> int:
        return self._number(episode.task)
