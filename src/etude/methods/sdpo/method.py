"""The student samples, and the same model, told more, grades every token."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from etude.config.tables import Settings as RunSettings
from etude.data.tasks import TaskSet
from etude.engine.device.memory import ModelSize
from etude.engine.load.source import Source
from etude.engine.model.logprobs import gather_logprobs
from etude.engine.update.batch import Batch
from etude.engine.update.gradients import Loss
from etude.episode import Episode, Group, Task, flatten
from etude.errors import InputError
from etude.methods.grpo import GRPO
from etude.methods.method import Method
from etude.methods.sdpo.hindsight import moments
from etude.methods.sdpo.hints import Hints, Told
from etude.methods.sdpo.settings import SDPOSettings
from etude.methods.sdpo.teacher import Lesson, SelfTeacher, lessons
from etude.methods.watching import watch
from etude.objectives.advantages import distillation_advantages
from etude.objectives.divergences import divergence, kl
from etude.objectives.policy import truncated_importance
from etude.rewards.reward import Reward


def _active(episode: Episode) -> bool:
    return bool(lessons(episode))


def _taught(episode: Episode) -> Tensor:
    """Which of its tokens are the policy's, and have a teacher."""
    if "taught" not in episode.extras:
        return torch.tensor(False)
    return torch.as_tensor(episode.extras["taught"])


def _taught_count(episode: Episode) -> int:
    return int(_taught(episode).sum())


class SDPO(Method, fully_declared=True):
    Settings = SDPOSettings
    options: SDPOSettings

    def __init__(self, options: SDPOSettings, settings: RunSettings) -> None:
        if options.has_context and not options.hindsight:
            options = options.with_defaults(hints=["context"], teacher="frozen")
        super().__init__(options, settings)
        self.uses_rewards = options.verifies or "feedback" in options.hints
        if options.hindsight and settings.env.active:  # it needs none, and reads any that it has
            own = [each for each in settings.rewards if (each.function or each.name) != "env"]
            self.uses_rewards = options.verifies or any(each.weight for each in own)
        if self.uses_rewards and not settings.rewards:
            raise InputError("sdpo needs rewards, as in rewards=math, or else an sdpo.context.")
        self.uses_reference = options.teacher in ("frozen", "trust_region")
        self.includes = [GRPO] if options.grpo_weight else []
        self._attempts = self._version = 0
        self._question: Task | None = None

    def unused(self) -> dict[str, str]:
        return self.unused_with_one_update("sdpo.importance_clip")

    def check(self, model: Source, rewards: Mapping[str, Reward]) -> None:
        if any(other.options.resample for other in self.included):
            raise InputError(
                "grpo.resample would drop the groups in which every sample fails, which sdpo "
                "learns from. Remove it."
            )
        self._hints = Hints(self.options, self.settings, rewards)

    def columns_read(self) -> Collection[str]:
        return [*super().columns_read(), *filter(None, [self.options.context])]

    def check_data(self, train: TaskSet) -> None:
        self._hints.check_data(train)

    def check_task(self, task: Task) -> None:
        self._hints.check_task(task)
        self._question = self._question or task
        if self.options.stop_when_solved and task.prompt != self._question.prompt:
            raise InputError(
                f"{task.origin} is a second question; sdpo.stop_when_solved is for one."
            )

    def other_prompts(self, task: Task) -> dict[str, Task]:
        texts = {"context": self._hints.context(task)}
        told = (Told(h, texts.get(h, f"<{h}>"), "<attempt>") for h in self._hints.possible)
        return {f"the teacher reads, with {t.hint}": self._hints.task(task, t) for t in told}

    def extra_memory(self, policy: ModelSize) -> int:
        return 4 * policy.trained * (self.options.teacher == "ema")

    def setup(self) -> None:
        self._teacher = SelfTeacher(self.options, self.run)

    def credit(self, groups: list[Group]) -> list[Group]:
        run, episodes = self.run, flatten(groups)
        self._version = run.policy.version
        for group in groups:
            if self.options.hindsight:
                self._look_back(group)
            else:
                self._prompt(group, [self._hints.told(episode, group) for episode in group])
        watch(episodes, _taught)
        failed = not all(map(self._hints.succeeded, episodes))
        only = self._hints.possible == ["feedback"] or (
            self.options.hindsight and not self.settings.env.active
        )
        silent = only and not any(map(_active, episodes))
        if run.step == 0 and any(run.gather(failed)) and all(run.gather(silent)):
            raise InputError(
                "sdpo has only feedback to learn from, and the first batch got none that fits. "
                'Have the reward return {"score": …, "feedback": "…"}, or allow demonstrations.'
            )
        if self.options.stop_when_solved:
            self._count_attempts(episodes)
        return self.included[0].credit(groups) if self.included else groups

    def _prompt(self, group: Group, hints: Sequence[Told | None]) -> None:
        """Each branch of an episode is read after its own prompt, with the episode's hint."""
        template, longest = self.run.template, max(len(e.completion_ids) for e in group)
        tasks = {b.task.prompt_ids: b.task for episode in group for b in episode.branches}

        @cache
        def prompt(original: tuple[int, ...], told: Told) -> tuple[int, ...]:
            task = tasks[original]
            if self.settings.env.active and told.hint != "context":
                told = told.as_text(template, task)
            return template.prompt_ids(self._hints.task(task, told))

        @cache
        def fitted(original: tuple[int, ...], told: Told) -> Told | None:
            return self._fitted(told, partial(prompt, original), longest)

        for episode, told in zip(group, hints, strict=True):
            made, shortened = [], False
            for branch in episode.branches:
                if told and branch.tokens and not episode.interaction.outcome.crashed:
                    original = branch.task.prompt_ids
                    shortened |= (shown := fitted(original, told)) != told
                    if shown:
                        made.append(Lesson(branch.tokens, prompt(original, shown)))
                        read = self._hints.task(branch.task, shown).prompt
                        episode.logged.setdefault("teacher_prompt", read)
            self._assign(episode, made, told.hint if told else "", shortened=shortened)

    def _look_back(self, group: Group) -> None:
        """Each turn is read after its own context, with what came of it."""
        wording = self.options.hindsight_template
        for episode in group:
            made, shortened, feedback = [], False, self._hints.feedback(episode)
            for moment in () if episode.interaction.outcome.crashed else moments(episode):
                if told := moment.told(wording, feedback):
                    prompt = cache(partial(moment.prompt, self.run.template, wording))
                    shown = self._fitted(told, prompt, len(moment.turn.tokens))
                    shortened |= shown != told
                    if shown:
                        made.append(Lesson(moment.turn.tokens, prompt(shown)))
                        hinted = moment.messages(wording, shown)[-1]
                        episode.logged.setdefault("teacher_prompt", []).append(hinted)
            self._assign(episode, made, "hindsight", shortened=shortened)

    def _fitted(
        self, told: Told, prompt: Callable[[Told], Sequence[int]], following: int
    ) -> Told | None:
        context = self.run.template.context
        limits = [context - following if context else None, self.options.max_prompt_tokens]
        return told.fitted(lambda own: all(n is None or len(prompt(own)) <= n for n in limits))

    def _assign(self, episode: Episode, made: list[Lesson], hint: str, *, shortened: bool) -> None:
        if made:
            taught = torch.zeros(len(episode.completion_ids), dtype=torch.bool)
            for lesson in made:
                taught[lesson.tokens.start : lesson.tokens.stop] = True
            episode.extras |= {"lessons": made, "taught": taught & torch.tensor(episode.trainable)}
            episode.logged["teacher_hint"] = hint
        self.run.metrics.add("sdpo/active", bool(made))
        self.run.metrics.add("sdpo/shortened", shortened)
        for each in self._hints.possible:
            self.run.metrics.add(f"sdpo/{each}", bool(made) and each == hint)

    def _count_attempts(self, episodes: list[Episode]) -> None:
        own = [(e.task.position, e.sample, self._hints.succeeded(e), e.text) for e in episodes]
        *_, verdicts, texts = zip(*sorted(chain(*self.run.gather(own))), strict=True)
        self._attempts += verdicts.index(True) + 1 if any(verdicts) else len(verdicts)
        self.run.metrics.add("sdpo/attempts", self._attempts)
        self.run.metrics.add("sdpo/solved", any(verdicts))
        if any(verdicts):
            self.run.stop(f"solved at attempt {self._attempts}.\n{texts[verdicts.index(True)]}")

    def has_signal(self, episode: Episode) -> bool:
        return _active(episode) or any(other.has_signal(episode) for other in self.included)

    def before_update(self, groups: list[Group]) -> None:
        self._teacher.read(flatten(groups))

    def losses(self) -> Sequence[Loss]:
        average, weight = self.options.average, self.options.grpo_weight

        def total(batch: Batch) -> Tensor:
            lengths = batch.gather(_taught_count).clamp(min=1) if average == "sequence" else 1
            return (self._per_token(batch) / lengths).sum()

        def count(episode: Episode) -> float:
            if average == "all_tokens":
                return episode.token_count
            return _active(episode) if average == "sequence" else _taught_count(episode)

        others = [loss.scaled(weight, "grpo") for other in self.included for loss in other.losses()]
        return [Loss(total, count).scaled(1 - weight, "sdpo" if others else None), *others]

    def _per_token(self, batch: Batch) -> Tensor:
        options, active = self.options, batch.gather(_taught)

        def measures(student: Tensor, teacher: Tensor, ids: Tensor) -> Sequence[Tensor]:
            if options.divergence == "sampled":
                own = gather_logprobs(student, ids)
                loss = -distillation_advantages(own, gather_logprobs(teacher, ids)) * own
            else:
                loss = divergence(
                    options.divergence, student, teacher,
                    beta=options.jsd_beta, top_k=options.top_k, students_top=True,
                )  # fmt: skip
            return kl(student.detach(), teacher), loss

        temperature = options.teacher_temperature or self.settings.sample.temperature
        reverse_kl, loss = self._teacher.compare(batch, measures, temperature)
        batch.log("teacher_kl", reverse_kl[active])
        clip = truncated_importance(batch.logprobs, batch.old_logprobs, options.importance_clip)
        return loss * clip * self.importance_weights(batch) * active

    def after_batch(self, groups: list[Group]) -> None:
        if self.run.policy.version != self._version:
            self._teacher.follow()
        for other in self.included:
            other.after_batch(groups)

    def validate(self, tasks: Sequence[Task], groups: list[Group]) -> None:
        """Only under a context: other hints come from grading these very samples."""
        for other in self.included:
            other.validate(tasks, groups)
        for group in groups:
            if "context" in self.options.hints and (text := self._hints.context(group[0].task)):
                self._prompt(group, [Told("context", text)] * len(group))
        if self.options.has_context:
            watch(flatten(groups), _taught)
            self._teacher.read(active := [*filter(_active, flatten(groups))])
            self.run.measure("teacher_kl", self._taught_kl, [active])

    def _taught_kl(self, batch: Batch) -> Tensor:
        return self._teacher.compare(batch)[0] * batch.gather(_taught)

    def state_dict(self) -> dict[str, Any]:
        others = [other.state_dict() for other in self.included]
        return {"teacher": self._teacher.state(), "attempts": self._attempts, "included": others}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._teacher.load(state["teacher"])
        self._attempts = state["attempts"]
        for other, own in zip(self.included, state["included"], strict=True):
            other.load_state_dict(own)
