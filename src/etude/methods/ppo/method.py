"""Each token's advantage comes from a critic, and the reward holds a KL penalty."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from etude.config.tables import Settings as RunSettings
from etude.engine.device.memory import ModelSize
from etude.engine.load.location import model_location
from etude.engine.load.source import Source
from etude.engine.update.batch import Batch
from etude.engine.update.gradients import Loss
from etude.episode import Episode, Group, Task, flatten
from etude.errors import InputError
from etude.methods.anchor import Anchored
from etude.methods.grpo import log_clipping
from etude.methods.ppo.critic import Critic
from etude.methods.ppo.settings import PPOSettings
from etude.methods.turns import turn_rewards
from etude.objectives.advantages import generalized_advantages, whitened
from etude.objectives.policy import adapted_kl_coef, clipped_loss, kl_estimate, probability_ratio
from etude.rewards.reward import Reward


class PPO(Anchored, fully_declared=True):
    name = "ppo"
    Settings = PPOSettings
    options: PPOSettings
    credits_turns = True

    def __init__(self, options: PPOSettings, settings: RunSettings) -> None:
        optim = settings.optim.with_defaults(passes=4)
        super().__init__(options, settings.model_copy(update={"optim": optim}))
        batch = settings.sample.prompts * settings.sample.group_size
        if options.adapts and options.kl_horizon < batch:
            raise InputError(f"ppo.kl_horizon counts samples, and a batch has {batch}. Raise it.")
        self._coefficient = options.kl_reward_coef
        self._critic_source: Source | None = None
        self._critic_sees = True
        self._updating: list[Episode] = []

    def unused(self) -> dict[str, str]:
        keys = ("clip_low", "clip_high", "dual_clip", "value_clip", "stop_kl")
        unused = {"env.discount": "ppo discounts from token to token, by ppo.discount"}
        return unused | self.unused_with_one_update(*(f"ppo.{key}" for key in keys))

    def check(self, model: Source, rewards: Mapping[str, Reward]) -> None:
        given, key = self.options.critic, "ppo.critic"
        if isinstance(given, str) and given in ("head", "copy"):
            self._critic_source = model if given == "copy" else None
            return
        named = isinstance(given, str)
        source = Source.find(key, model_location(key, given), None if named else model.tokenizer)
        ours, theirs = model.tokenizer.get_vocab(), source.tokenizer.get_vocab()
        if not ours.items() <= theirs.items() or source.vocabulary < model.vocabulary:
            raise InputError(
                f"{key} reads the policy's token ids, so it needs the same vocabulary."
            )
        if source.context and source.context < (model.context or 0):
            raise InputError(f"{key} has a shorter context than the policy. Choose another.")
        self._critic_source = source
        self._critic_sees = (source.processor, type(source.config)) == (
            model.processor,
            type(model.config),
        )

    def check_task(self, task: Task) -> None:
        if task.images and not self._critic_sees:
            raise InputError(
                f"{task.origin}: the row has an image, which the critic would not read as the "
                "policy does. Give ppo.critic a model with the policy's class and processor."
            )

    def extra_memory(self, policy: ModelSize) -> int:
        size = ModelSize.of(self._critic_source.skeleton()).parameters if self._critic_source else 0
        return super().extra_memory(policy) + int(
            size * (4 + 12 * policy.trained / policy.parameters)
        )

    def setup(self) -> None:
        super().setup()
        self._critic = Critic(self.options, self.run, self._critic_source)

    def parameter_groups(self) -> Sequence[dict[str, Any]]:
        return self._critic.shared_groups()

    def credit(self, groups: list[Group]) -> list[Group]:
        options, groups = self.options, self.scored(groups)
        episodes = [episode for episode in flatten(groups) if episode.token_count]
        for episode in episodes:
            episode.reward = episode.unpenalized - options.missing_end_penalty * episode.hit_limit
        estimates = self._critic.estimate(episodes)
        penalties = self.penalize(episodes, self._coefficient)

        # Tokens that were not sampled, such as a tool's, are no steps.
        masks = [torch.tensor(episode.trainable) for episode in episodes]
        values = [estimate[mask] for estimate, mask in zip(estimates, masks, strict=True)]
        advantages = []
        for episode, penalty, own in zip(episodes, penalties, values, strict=True):
            rewards = self._earned(episode) - penalty
            advantages.append(
                generalized_advantages(rewards, own, options.discount, options.gae_lambda)
            )
        returns = [advantage + own for advantage, own in zip(advantages, values, strict=True)]

        everyone = self._across_ranks(advantages)
        for episode, mask, *own_rows in zip(
            episodes, masks, advantages, values, returns, strict=True
        ):
            own_rows[0] = whitened(own_rows[0], everyone) if options.whiten else own_rows[0]
            episode.advantages, episode.extras["values"], episode.extras["returns"] = (
                torch.zeros(len(mask)).masked_scatter(mask, row) for row in own_rows
            )
            episode.extras["moved"] = torch.zeros(len(mask))
        if len(everyone) > 1 and (spread := self._across_ranks(returns).var()) > 0:
            self.run.metrics.add("explained_variance", float(1 - everyone.var() / spread))
        self.run.metrics.add("kl_coef", self._coefficient)
        return [[episode for episode in group if episode.token_count] for group in groups]

    def _earned(self, episode: Episode) -> Tensor:
        """For each of the policy's tokens. A reward lands on the last of its turn or episode."""
        earned = torch.zeros(episode.token_count)
        if self.settings.env.by_turn:
            ends = torch.tensor([len(turn.tokens) for turn in episode.policy_turns]).cumsum(0)
            earned[ends - 1] = turn_rewards(episode, episode.unpenalized, self.run.rewards).float()
        else:
            earned[-1] = episode.unpenalized
        return earned

    def _across_ranks(self, rows: Sequence[Tensor]) -> Tensor:
        return torch.cat(self.run.gather(torch.cat([torch.zeros(0), *rows])))

    def losses(self) -> Sequence[Loss]:
        policy = Loss(self._policy_loss, name="policy")
        return [policy, *self._critic.shared_losses(), *self.entropy_bonus()]

    def _policy_loss(self, batch: Batch) -> Tensor:
        ratio = probability_ratio(batch.logprobs, batch.old_logprobs)
        advantages = batch.gather(lambda episode: episode.advantages)
        own = self.options
        loss = clipped_loss(ratio, advantages, own.clip_low, own.clip_high, own.dual_clip)
        log_clipping(batch, loss, ratio, advantages)
        moved = kl_estimate(batch.old_logprobs, batch.logprobs)
        batch.log("approx_kl", moved)
        batch.store(lambda episode: episode.extras["moved"], moved)
        return (loss * self.importance_weights(batch)).sum()

    def before_update(self, groups: list[Group]) -> None:
        self._updating = flatten(groups)
        self._critic.update(groups)

    def after_update(self) -> bool:
        self.run.metrics.tally("updates/taken", 1)
        if self.options.stop_kl is None:
            return True
        moved = [e.extras["moved"][torch.tensor(e.trainable)] for e in self._updating]
        return not self._across_ranks(moved).mean() > self.options.stop_kl

    def after_batch(self, groups: list[Group]) -> None:
        super().after_batch(groups)
        options = self.options
        penalties = self._across_ranks(
            [torch.tensor([e.scoring.kl_penalty for e in flatten(groups)])]
        )
        if options.adapts and len(penalties):
            kl, share = (
                float(penalties.mean()) / self._coefficient,
                len(penalties) / options.kl_horizon,
            )
            self._coefficient = adapted_kl_coef(self._coefficient, kl, options.kl_target, share)

    def validate(self, tasks: Sequence[Task], groups: list[Group]) -> None:
        self.penalize(flatten(self.scored(groups)), self._coefficient)

    def state_dict(self) -> dict[str, Any]:
        own = {"critic": self._critic.state_dict(), "kl_coef": self._coefficient}
        return super().state_dict() | own | {"first_kl_coef": self.options.kl_reward_coef}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._critic.load_state_dict(state["critic"])
        # Unless this is a branch, with a weight of its own.
        first = self.options.kl_reward_coef
        if self.options.adapts and state.get("first_kl_coef", first) == first:
            self._coefficient = state["kl_coef"]
