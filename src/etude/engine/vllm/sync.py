"""Keep vLLM's weights those of the policy, and show that they are."""

import secrets
import shutil
from collections import deque
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from etude.engine.device.rounding import cast, is_cast
from etude.engine.load.policy import Policy
from etude.engine.load.writing import Weights, as_published
from etude.engine.model.logprobs import gather_logprobs
from etude.engine.model.scoring import Targets, infer
from etude.engine.vllm.backend import Backend, VllmPlan
from etude.engine.vllm.transfer import writing
from etude.episode import Episode, Task
from etude.errors import ScoringError

_PROBE = (
    "A study is a short piece that trains one skill. Play it slowly at first, then a little "
    "faster each day.\n\nQuestion: If a pupil plays 12 bars a minute, how many does she play in "
    "a quarter of an hour?\nAnswer: 12 * 15 = 180 bars.\n\ndef bars(minutes):\n"
    "    return 12 * minutes\n"
)
_PROBE_TOKENS = 96
# The trainer's log-probs have moved if they have by more than both of these:
_MOVED = 1e-5  # nats a token, which covers fp32's rounding
_ROUNDINGS = 3  # times the two sides' difference, which covers bf16's
_STILL = 0.02  # vLLM has not moved if it has by less than this share of the trainer's movement


@dataclass(frozen=True)
class _ProbeScores:
    """Both sides' log-probs of the probe, for one version of the weights."""

    version: int
    trainer: Tensor
    sampler: Tensor


def _distance(one: Tensor, other: Tensor) -> float:
    return float((one - other).abs().mean())


class WeightSync:
    def __init__(self, policy: Policy, plan: VllmPlan, backend: Backend, folder: Path) -> None:
        self.version: int | None = None  # that vLLM is known to hold
        self.share: float | None = None  # of the model's bytes, that the last sync to a server sent
        self._policy, self._backend, self._folder = policy, backend, folder
        usual_tolerance = 0.01 if plan.hardware.dtype == torch.float32 else 0.1
        self._adapter, self._tolerance = plan.adapter, plan.settings.tolerance or usual_tolerance
        self._mesh, self._skeleton = policy.hardware.mesh, plan.source.skeleton()
        self._aliases: dict[str, str] = self._skeleton.all_tied_weights_keys if plan.untied else {}
        self._writes = not (backend.shared and self._mesh.rank)
        self.clear()  # a killed run may have left files
        self._name, first = self._mesh.broadcast((secrets.token_hex(4), backend.first_number))
        self._numbers, self._has_base = count(first), False
        length = min(_PROBE_TOKENS, plan.context - 1) if plan.context else _PROBE_TOKENS
        self._probe = plan.source.tokenizer.encode(_PROBE)[:length]
        self._history: list[_ProbeScores] = []  # the first, and the last at which vLLM's changed

    def send(self) -> float:
        """Send the policy's weights and `check` them. This is a collective."""
        policy, self.version, share = self._policy, None, None
        tag = f"etude-{self._name}-{next(self._numbers)}-{policy.version}"
        with self._mesh.together():
            # A new adapter is zero, so the first sync sends its base, whatever vLLM had.
            if self._adapter and self._has_base:
                self._send_adapter(tag)
            else:
                weights = policy.whole_weights()
                try:
                    published = as_published(self._skeleton, self._rounded(weights))
                    share = self._backend.load_weights(published, tag)
                finally:
                    deque(weights, 0)  # a rank that stopped gathering would hang the others
        self._has_base = True
        self.share = self._mesh.broadcast(share) if self._backend.shared else None
        difference = self.check()
        self.version = policy.version
        return difference

    def _rounded(self, weights: Weights) -> Weights:
        for name, weight in weights:
            names = [name, *(alias for alias, target in self._aliases.items() if target == name)]
            is_rounded = is_cast(self._skeleton, name, weight)
            dtype = self._policy.hardware.dtype if is_rounded else weight.dtype
            yield from dict.fromkeys(names, cast(weight, dtype)).items()

    def _send_adapter(self, tag: str) -> None:
        folder = self._folder / "adapters" / tag
        if self._writes:
            shutil.rmtree(folder.parent, ignore_errors=True)
            with writing(folder):
                self._policy.save_adapter(folder)
        self._backend.load_adapter(folder, tag)

    def check(self) -> float:
        """Return the two sides' mean difference in log-probs, or raise. This is a collective.

        One update moves log-probs less than the two sides' kernels differ, so agreement alone
        would pass old weights. But vLLM repeats its own rounding: where the trainer's log-probs
        have moved since an earlier sync and vLLM's have not, it still holds that sync's weights.
        """
        trainer, difference = self._score(), 0.0
        with self._mesh.together():
            if (scored := self._backend.score(self._probe)) is not None:
                scores = _ProbeScores(self._policy.version, trainer, torch.tensor(scored))
                difference = self._compare(scores)
        return self._mesh.broadcast(difference)

    def _compare(self, now: _ProbeScores) -> float:
        failed = f"vllm: the weights of update {now.version} failed to sync"
        difference, still = _distance(now.trainer, now.sampler), False
        if not now.trainer.isfinite().all():
            return 0.0  # the policy has diverged, which sampling will say
        for then in self._history:
            moved = _distance(now.trainer, then.trainer)
            still = _distance(now.sampler, then.sampler) <= _STILL * moved
            # In bf16, an update that is lost in vLLM's rounding can still change the trainer's.
            if still and moved > max(_MOVED, _ROUNDINGS * _distance(then.trainer, then.sampler)):
                held = f"those of update {then.version}" if then.version else "the initial ones"
                raise ScoringError(
                    f"{failed}: vLLM still holds {held}. Since then the trainer's log-probs have "
                    f"moved by {moved:.2g} a token, and vLLM's have not. See vLLM's log."
                )
        if not difference <= self._tolerance:
            raise ScoringError(
                f"{failed}: vLLM's log-probs differ from the trainer's by {difference:.2g} a "
                f"token, more than vllm.tolerance={self._tolerance:g}. See vLLM's log for weights "
                "that it did not load, and check that it runs the same architecture. A difference "
                "just above the tolerance may be bf16's rounding; if so, raise it."
            )
        if not still:
            self._history[1:] = [now]
        return difference

    def _score(self) -> Tensor:
        policy, ids = self._policy, self._probe
        episode = Episode(Task("", prompt_ids=(ids[0],)), completion_ids=ids[1:])
        head = replace(policy.head, vocabulary=1 << 24)  # a prompt is scored with the padding rows

        def logprobs(hidden: Tensor, targets: Targets) -> Tensor:
            return gather_logprobs(head.logits(hidden, 1.0).logprobs, policy.tensor(targets.ids))

        return infer(policy, [episode], logprobs)[0]

    def clear(self) -> None:
        if self._writes:
            shutil.rmtree(self._folder, ignore_errors=True)
