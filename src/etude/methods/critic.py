"""PPO's critic: a value head on the policy's hidden states, or on a model of its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from etude.engine.load.policy import Policy
from etude.engine.load.source import Source
from etude.engine.model.scoring import infer, keep_old_logprobs
from etude.engine.update.batch import Batch
from etude.engine.update.gradients import Loss, Objective
from etude.engine.update.optimizer import Optimizer
from etude.episode import Episode, Group
from etude.errors import InputError
from etude.methods.tables import PPOSettings
from etude.metrics import Metrics
from etude.objectives.policy import value_loss
from etude.run_state import RunState


class PPOCredit(NamedTuple):
    """Each has one entry for each completion token."""

    old_values: Tensor
    returns: Tensor
    approx_kl: Tensor  # how far the policy had moved, at the episode's latest update


def find_critic(given: Any, policy: Source) -> Source | None:
    """The model that `ppo.critic` names. None stands for a head on the policy itself."""
    key, named = "ppo.critic", isinstance(given, str)
    if named and given in ("head", "copy"):
        return policy if given == "copy" else None
    source = Source.find(key, given, None if named else policy.tokenizer, policy.finder)
    ours, theirs = policy.tokenizer.get_vocab(), source.tokenizer.get_vocab()
    if not ours.items() <= theirs.items() or source.vocabulary < policy.vocabulary:
        raise InputError(f"{key} reads the policy's token ids, so it needs the same vocabulary.")
    if source.context and source.context < (policy.context or 0):
        raise InputError(f"{key} has a shorter context than the policy. Choose another.")
    return source


class Critic:
    """A token's value is read from the state that predicts it, before the token is chosen."""

    def __init__(self, options: PPOSettings, run: RunState, source: Source | None) -> None:
        self._options, self._run = options, run
        self._model = policy = run.policy
        optim, lora = run.settings.optim, run.settings.lora
        if source:
            self._model = Policy(
                source, policy.hardware, policy.token_budget, lora, run.settings.seed,
                optim.activation_checkpointing, optim.train_vision, samples=False,
            )  # fmt: skip
            self._model.freeze_head()
        # From zero, so that the first advantages are not the noise of a random layer.
        self._head = nn.Linear(self._model.width, 1, device=policy.hardware.device)
        nn.init.zeros_(self._head.weight)
        nn.init.zeros_(self._head.bias)
        rate = options.critic_lr or optim.lr
        self._groups = [{"params": [*self._head.parameters()], "lr": rate, "weight_decay": 0.0}]
        optim = optim.model_copy(update={"lr": rate})
        self._optimizer = Optimizer(self._model, optim, self._groups) if source else None

    def _values(self, hidden: Tensor) -> Tensor:
        values: Tensor = self._head(hidden.float())
        return values.squeeze(-1)

    def estimate(self, episodes: Sequence[Episode]) -> list[Tensor]:
        """Each token's value. On the policy, one pass gives the old log-probs too."""
        self._estimated_by = self._model.version
        if self._optimizer:
            return infer(self._model, episodes, lambda hidden, _: self._values(hidden))
        temperature = self._run.settings.sample.temperature
        return keep_old_logprobs(self._model, episodes, temperature, self._values)

    def _loss(self, batch: Batch) -> Tensor:
        values = self._values(batch.hidden)
        old = values.detach()  # until they move: the estimates differ from these by rounding
        if self._model.version != self._estimated_by:
            old = batch.gather(lambda episode: episode.credit[PPOCredit].old_values)
        returns = batch.gather(lambda episode: episode.credit[PPOCredit].returns)
        loss = value_loss(values, old, returns, self._options.value_clip)
        batch.log("clip_ratio/value", loss > value_loss(values, old, returns, 0))
        return loss.sum()

    def shared_groups(self) -> list[dict[str, Any]]:
        return [] if self._optimizer else self._groups

    def shared_losses(self) -> list[Loss]:
        loss = Loss(self._loss).scaled(self._options.value_coef, "value")
        return [] if self._optimizer else [loss]

    def update(self, groups: list[Group]) -> None:
        """A step for a model of its own."""
        if self._optimizer:
            self._optimizer.set_step(self._run.step, self._run.steps)
            # Whole episodes, as the engine then runs no output head that nothing reads.
            objective = Objective([Loss(self._loss)], unit="episode")
            self._optimizer.update(objective, groups, logged := Metrics())
            names = {"loss": "loss/value", "clip_ratio/value": "clip_ratio/value"}
            for name, value in self._run.reduced(logged).items():
                self._run.metrics.add(names.get(name, f"critic/{name}"), value)

    def state_dict(self) -> dict[str, Any]:
        body = self._model.module.parameters() if self._optimizer else ()
        weights = [p for p in (*self._head.parameters(), *body) if p.requires_grad]
        optimizer = self._optimizer.state_dict() if self._optimizer else None
        return {"weights": weights, "optimizer": optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        weight, bias, *body = state["weights"]
        self._head.load_state_dict({"weight": weight, "bias": bias})
        if self._optimizer:
            self._model.load_trained(body)
            self._optimizer.load_state_dict(state["optimizer"])
