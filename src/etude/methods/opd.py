"""On-policy distillation: the student samples, and a teacher grades every token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from etude.config.tables.top import Settings as RunSettings
from etude.data.read.parts import Replies
from etude.engine.model.logprobs import gather_logprobs
from etude.engine.update.batch import Batch
from etude.engine.update.gradients import Loss
from etude.episode import Episode, Group, Task, flatten
from etude.methods.method import Method
from etude.methods.tables import OPDSettings
from etude.methods.watching import compare, watch
from etude.objectives.advantages import discounted_sums, distillation_advantages, group_advantages
from etude.objectives.divergences import divergence, kl
from etude.objectives.policy import probability_ratio
from etude.rollouts.data import from_data
from etude.teachers.roster import Teachers
from etude.teachers.teacher import Grade


@dataclass
class Grading:
    graded: Tensor  # for each token, whether the teacher could grade it
    reward_advantage: float = 0.0  # an unscored episode learns from the teacher alone


class OPD(Method, fully_declared=True):
    Settings = OPDSettings
    options: OPDSettings
    uses_teacher = centers_scores = True

    def __init__(self, options: OPDSettings, settings: RunSettings) -> None:
        self.centers_scores &= options.divergence == "sampled" or options.reward_weight > 0
        super().__init__(options, settings)
        options.refuse_conflicts(settings)
        self.uses_rewards |= options.reward_weight > 0
        if not options.on_policy:
            self.samples, self.default_turns = False, "all"
        # Whether a token's advantage depends on other tokens, and so cannot wait for the loss.
        self._in_advance = options.discount > 0

    def suit(self, teachers: Teachers) -> None:
        self._in_advance |= any(teacher.why_aligned for teacher in teachers)
        if why := teachers.why_sampled:
            self.options = self.options.for_sampled_tokens(why)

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

    def credit(self, groups: list[Group]) -> list[Group]:
        episodes = flatten(groups)
        if self.options.divergence != "sampled":
            self._keep_teacher_states(episodes)
            self._credit_rewards(groups)
            return groups
        grades = self._grade(episodes)
        self._credit_rewards(groups)
        if self._in_advance:
            self.run.keep_old_logprobs(episodes)
        for episode, grade in zip(episodes, grades, strict=True):
            episode.advantages = torch.full_like(grade.logprobs, _reward_advantage(episode))
            if self._in_advance:
                self._credit_pieces(episode, grade)
        return groups

    def _grade(self, episodes: list[Episode], temperature: float | None = None) -> list[Grade]:
        grades = self.run.teacher.grades(episodes, temperature)
        for episode, grade in zip(episodes, grades, strict=True):
            self._note_graded(episode, grade.graded)
            episode.teacher_logprobs = grade.logprobs
        return grades

    def _keep_teacher_states(self, episodes: list[Episode]) -> None:
        for episode, hidden in zip(episodes, self.run.teacher.hidden_states(episodes), strict=True):
            self._note_graded(episode, hidden.any(-1))
            episode.credit.teacher_hidden = hidden
            # Filled in by the loss, which runs the teacher's head anyway.
            episode.teacher_logprobs = torch.zeros(len(hidden))
        watch(episodes, _graded)

    def _note_graded(self, episode: Episode, graded: Tensor) -> None:
        episode.credit.put(Grading(graded))
        ungraded = int((~graded)[episode.trainable].sum())
        if ungraded or self.settings.env.active or self.run.teacher.of(episode.task).why_aligned:
            self.run.metrics.add("teacher_ungraded", ungraded, episode.token_count)

    def _credit_rewards(self, groups: list[Group]) -> None:
        for group in self.scored(groups):
            rewards = torch.tensor([episode.reward for episode in group], dtype=torch.float64)
            centred = self.options.reward_weight * group_advantages(rewards, normalize_std=False)
            for episode, advantage in zip(group, centred.tolist(), strict=True):
                episode.credit[Grading].reward_advantage = advantage

    def _credit_pieces(self, episode: Episode, grade: Grade) -> None:
        """A piece's log-prob is the sum of its tokens', so each takes its whole advantage."""
        logprobs = episode.old_full_logprobs
        assert logprobs is not None
        assert episode.advantages is not None
        # Tokens that the policy did not write, such as a tool's, are no steps.
        counted = grade.graded & torch.tensor(episode.trainable, dtype=torch.bool)
        steps, pieces = grade.pieces[counted].unique(return_inverse=True)
        gaps = distillation_advantages(logprobs, grade.logprobs)[counted]
        totals = torch.zeros(len(steps)).index_add(0, pieces, gaps)
        totals = self.options.kl_coef * discounted_sums(totals, self.options.discount)
        episode.advantages[counted] += totals[pieces]
        episode.teacher_logprobs = grade.logprobs.where(grade.graded, logprobs)

    def losses(self) -> Sequence[Loss]:
        per_token = self._sampled if self.options.divergence == "sampled" else self._whole
        return [Loss(lambda batch: per_token(batch).sum())]

    def _sampled(self, batch: Batch) -> Tensor:
        teacher_logprobs = batch.gather(lambda episode: episode.teacher_logprobs)
        immediate = distillation_advantages(batch.old_full_logprobs, teacher_logprobs)
        immediate = immediate * batch.gather(_graded)
        self.run.teacher.log(batch, "teacher_kl", -immediate)
        if self._in_advance:
            advantages = batch.gather(lambda episode: episode.advantages)
        else:
            advantages = self.options.kl_coef * immediate + batch.gather(_reward_advantage)
            batch.store(lambda episode: episode.advantages, advantages)
        ratio = probability_ratio(batch.logprobs, batch.old_logprobs)
        return self.corrected_loss(batch, -advantages * ratio, advantages)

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
            return loss * self.importance_weights(batch)
        ratio = probability_ratio(batch.logprobs, batch.old_logprobs)
        advantages = batch.gather(_reward_advantage)
        return self.corrected_loss(batch, loss - advantages * ratio, advantages)

    def validate(self, tasks: Sequence[Task], groups: list[Group]) -> None:
        def reverse_kl(batch: Batch) -> Tensor:
            teachers = [self.run.teacher.distribution(temperature=1.0)]
            return compare(batch, teachers)[0] * batch.gather(_graded)

        episodes = flatten(groups if self.samples else from_data(tasks))
        if self.run.teacher.why_sampled:
            self._estimate_kl(episodes)
            return
        self._keep_teacher_states(episodes)
        for teacher, its_episodes in self.run.teacher.share_out(episodes):
            name, *also = teacher.metrics("teacher_kl")
            self.run.measure(name, reverse_kl, [its_episodes], *also)

    def _estimate_kl(self, episodes: list[Episode]) -> None:
        """The mean of log p − log q estimates the KL only if the samples were drawn from p."""
        run, drawn = self.run, self.settings.eval
        from_p = (drawn.temperature, drawn.top_p, drawn.top_k) == (1, 1, 0)
        metric = "teacher_kl" if from_p else "teacher_logprob_gap"
        grades, students = self._grade(episodes, 1.0), run.policy.logprobs(episodes, 1.0)
        for episode, grade, logprobs in zip(episodes, grades, students, strict=True):
            episode.old_full_logprobs = logprobs
            episode.teacher_logprobs = grade.logprobs.where(grade.graded, logprobs)
            total = float((logprobs - episode.teacher_logprobs)[episode.trainable].sum())
            for name in run.teacher.of(episode.task).metrics(metric):
                run.metrics.add(name, total, episode.token_count)


def _graded(episode: Episode) -> Tensor:
    return episode.credit[Grading].graded


def _reward_advantage(episode: Episode) -> float:
    return episode.credit[Grading].reward_advantage
