"""On-policy distillation: the student samples, and a teacher grades every token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from etude.config.tables import Settings as RunSettings
from etude.data.read.replies import Replies
from etude.engine.model.logprobs import gather_logprobs
from etude.engine.update.batch import Batch
from etude.engine.update.gradients import Loss
from etude.episode import Episode, Group, Task, flatten
from etude.errors import InputError
from etude.methods.method import Method
from etude.methods.opd.settings import OPDSettings
from etude.methods.watching import compare, watch
from etude.objectives.advantages import discounted_sums, distillation_advantages, group_advantages
from etude.objectives.divergences import divergence, kl
from etude.objectives.policy import probability_ratio
from etude.rollouts.data import from_data
from etude.teachers.roster import Teachers
from etude.teachers.teacher import Grade


class OPD(Method, fully_declared=True):
    Settings = OPDSettings
    options: OPDSettings
    uses_teacher = True

    def __init__(self, options: OPDSettings, settings: RunSettings) -> None:
        super().__init__(options, settings)
        self.uses_rewards |= options.reward_weight > 0
        if options.reward_weight and settings.sample.group_size < 2:
            raise InputError(
                "opd.reward_weight compares the samples of a prompt with each other, so "
                "sample.group_size must be at least 2."
            )
        if not options.on_policy:
            self.samples, self.default_turns = False, "all"
        if options.on_policy < 1:
            self._check_mixing()
        # Whether a token's advantage depends on other tokens, and so cannot wait for the loss.
        self._in_advance = options.discount > 0

    def _check_mixing(self) -> None:
        options, settings = self.options, self.settings
        obstacles = {
            "opd.divergence=sampled holds only for the student's samples": options.divergence
            == "sampled",
            "opd.reward_weight compares samples": options.reward_weight,
            "[env] plays its own episodes": options.on_policy and settings.env.active,
            "vllm.ahead samples for every prompt": settings.vllm.ahead,
            "data.turns=together is for SFT": settings.data.turns == "together",
        }
        for why in filter(obstacles.get, obstacles):
            raise InputError(f"opd.on_policy is below 1, but {why}. Remove one of them.")

    def given_replies(self) -> Replies | None:
        return "one" if self.options.on_policy < 1 else None

    def collect(self, tasks: Sequence[Task]) -> list[Group]:
        """Every stretch of the data has the right share of samples. Validation only samples."""
        share = 1 if self.run.validating else self.options.on_policy
        given = [t for t in tasks if int((t.position + 1) * share) == int(t.position * share)]
        for episode in flatten(groups := from_data(given)):
            episode.text = self.run.template.decode(episode.task, episode.completion_ids)
            episode.sampled.entropy = torch.nan  # which is of samples
        taken = {task.position for task in given}
        others = [task for task in tasks if task.position not in taken]
        return (super().collect(others) if share else []) + groups

    def suit(self, teachers: Teachers) -> None:
        """Settle the divergence, once it is known what the teachers can give."""
        self._in_advance |= any(teacher.why_aligned for teacher in teachers)
        if why := teachers.why_sampled:
            if self.options.on_policy < 1:
                raise InputError(
                    f"opd.on_policy below 1 needs the teacher's whole distribution, but {why}. "
                    "To learn from the data's replies alone, use method=sft."
                )
            self.options = self.options.with_defaults(divergence="sampled")
            if self.options.divergence != "sampled":
                raise InputError(
                    f"opd.divergence '{self.options.divergence}' needs the teacher's whole "
                    f"distribution, but {why}. Set opd.divergence=sampled."
                )

    def credit(self, groups: list[Group]) -> list[Group]:
        episodes = flatten(groups)
        for group in groups:
            self._credit_task(group)
        if self.options.divergence != "sampled":
            self._keep_teacher_states(episodes)
            return groups
        grades = self.run.teacher.grades(episodes)
        for episode, grade in zip(episodes, grades, strict=True):
            self._note_graded(episode, grade.graded)
            episode.teacher_logprobs = grade.logprobs
            episode.advantages = torch.full_like(grade.logprobs, _task_advantage(episode))
        if self._in_advance:
            self.run.keep_old_logprobs(episodes)
            for episode, grade in zip(episodes, grades, strict=True):
                assert episode.credit.old_full_logprobs is not None
                self._credit_pieces(episode, grade, episode.credit.old_full_logprobs)
        return groups

    def _credit_task(self, group: Group) -> None:
        scored = [episode for episode in group if episode.reward is not None]
        rewards = torch.tensor([episode.reward for episode in scored], dtype=torch.float64)
        centred = group_advantages(rewards, normalize_std=False).tolist()
        for episode, advantage in zip(scored, centred, strict=True):
            episode.extras["task_advantage"] = self.options.reward_weight * advantage

    def _credit_pieces(self, episode: Episode, grade: Grade, own: Tensor) -> None:
        """A piece's log-prob is the sum of its tokens', so each takes its whole advantage."""
        # Tokens that the policy did not write, such as a tool's, are no steps.
        counted = grade.graded & torch.tensor(episode.trainable, dtype=torch.bool)
        steps, pieces = grade.pieces[counted].unique(return_inverse=True)
        gaps = distillation_advantages(own, grade.logprobs)[counted]
        totals = torch.zeros(len(steps)).index_add(0, pieces, gaps)
        totals = self.options.kl_coef * discounted_sums(totals, self.options.discount)
        assert episode.advantages is not None
        episode.advantages[counted] += totals[pieces]
        episode.teacher_logprobs = grade.logprobs.where(grade.graded, own)

    def _note_graded(self, episode: Episode, graded: Tensor) -> None:
        episode.extras["graded"] = graded
        ungraded = int((torch.tensor(episode.trainable, dtype=torch.bool) & ~graded).sum())
        if ungraded or self.settings.env.active or self.run.teacher.of(episode.task).why_aligned:
            self.run.metrics.add("teacher_ungraded", ungraded, episode.token_count)

    def _keep_teacher_states(self, episodes: list[Episode]) -> None:
        for episode, hidden in zip(episodes, self.run.teacher.hidden_states(episodes), strict=True):
            self._note_graded(episode, hidden.any(-1))
            episode.credit.teacher_hidden = hidden
            # Filled in by the loss, which runs the teacher's head anyway.
            episode.teacher_logprobs = torch.zeros(len(hidden))
        watch(episodes, _graded)

    def losses(self) -> Sequence[Loss]:
        per_token = self._sampled if self.options.divergence == "sampled" else self._whole
        return [Loss(lambda batch: (per_token(batch) * self.importance_weights(batch)).sum())]

    def _sampled(self, batch: Batch) -> Tensor:
        teacher_logprobs = batch.gather(lambda episode: episode.teacher_logprobs)
        immediate = distillation_advantages(batch.old_full_logprobs, teacher_logprobs)
        immediate = immediate * batch.gather(_graded)
        self.run.teacher.log(batch, "teacher_kl", -immediate)
        if self._in_advance:
            advantages = batch.gather(lambda episode: episode.advantages)
        else:
            advantages = self.options.kl_coef * immediate + batch.gather(_task_advantage)
            batch.store(lambda episode: episode.advantages, advantages)
        return -advantages * probability_ratio(batch.logprobs, batch.old_logprobs)

    def _whole(self, batch: Batch) -> Tensor:
        options = self.options

        def measures(student: Tensor, teacher: Tensor, ids: Tensor) -> Sequence[Tensor]:
            loss = divergence(
                options.divergence, student, teacher, beta=options.jsd_beta, top_k=options.top_k
            )
            exact = options.divergence == "reverse_kl" and not options.top_k
            reverse_kl = loss.detach() if exact else kl(student.detach(), teacher)
            return reverse_kl, loss, gather_logprobs(teacher, ids)

        teachers = [self.run.teacher.distribution()]
        reverse_kl, loss, teacher_logprobs = compare(batch, teachers, measures)
        loss = loss * (graded := batch.gather(_graded))
        self.run.teacher.log(batch, "teacher_kl", reverse_kl * graded)
        batch.store(lambda episode: episode.teacher_logprobs, teacher_logprobs)
        if not options.reward_weight:
            return loss
        ratio = probability_ratio(batch.logprobs, batch.old_logprobs)
        return loss - batch.gather(_task_advantage) * ratio

    def validate(self, tasks: Sequence[Task], groups: list[Group]) -> None:
        def reverse_kl(batch: Batch) -> Tensor:
            teachers = [self.run.teacher.distribution(temperature=1.0)]
            return compare(batch, teachers)[0] * batch.gather(_graded)

        episodes = flatten(groups if self.samples else from_data(tasks))
        if self.run.teacher.why_sampled:
            self._estimate_kl(episodes)
            return
        self._keep_teacher_states(episodes)
        for teacher, own in self.run.teacher.share_out(episodes):
            name, *also = teacher.metrics("teacher_kl")
            self.run.measure(name, reverse_kl, [own], *also)

    def _estimate_kl(self, episodes: list[Episode]) -> None:
        """The mean of log p − log q estimates the KL only if the samples were drawn from p."""
        run, drawn = self.run, self.settings.eval
        from_p = (drawn.temperature, drawn.top_p, drawn.top_k) == (1, 1, 0)
        metric = "teacher_kl" if from_p else "teacher_logprob_gap"
        grades, own = run.teacher.grades(episodes, 1.0), run.policy.logprobs(episodes, 1.0)
        for episode, grade, logprobs in zip(episodes, grades, own, strict=True):
            self._note_graded(episode, grade.graded)
            episode.credit.old_full_logprobs = logprobs
            episode.teacher_logprobs = grade.logprobs.where(grade.graded, logprobs)
            gaps = logprobs - episode.teacher_logprobs
            total = float(gaps[torch.tensor(episode.trainable, dtype=torch.bool)].sum())
            for name in run.teacher.of(episode.task).metrics(metric):
                run.metrics.add(name, total, episode.token_count)


def _graded(episode: Episode) -> Tensor | bool:
    """A subclass's own `credit` may not have said."""
    graded: Tensor | bool = episode.extras.get("graded", True)
    return graded


def _task_advantage(episode: Episode) -> float:
    return float(episode.extras.get("task_advantage", 0.0))  # an unscored episode has none
