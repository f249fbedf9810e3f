"""Keep vLLM's weights those of the policy, and show that they are."""

import secrets
import shutil
from collections import deque
from dataclasses import replace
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
_MOVED = 1e-5  # nats a token; a change of less may be fp32's rounding
_NEARER = 3  # vLLM holds an earlier version if it is so many times nearer to that one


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
        self._history: dict[int, Tensor] = {}  # the trainer's scores of the probe, by version
        self._adapters: list[Path] = []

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
            # A request that was on its way during the pause makes vLLM read the last one again.
            self._adapters.append(folder)
            if len(self._adapters) > 2:
                shutil.rmtree(self._adapters.pop(0), ignore_errors=True)
            with writing(folder):
                self._policy.save_adapter(folder)
        self._backend.load_adapter(folder, tag)

    def check(self) -> float:
        """Return the two sides' mean difference in log-probs, or raise. This is a collective.

        One update moves log-probs by less than the tolerance, so agreement alone would pass old
        weights. vLLM's must also be no nearer to an earlier version's than rounding explains.
        """
        trainer, differences = self._score(), [0.0]
        with self._mesh.together():
            scores = self._backend.score(self._probe)
            if trainer.isfinite().all():  # or the policy has diverged, which sampling will say
                differences += [self._compare(x, trainer, torch.tensor(scores[x])) for x in scores]
        self._history.setdefault(self._policy.version, trainer)
        return self._mesh.broadcast(max(differences))

    def _compare(self, engine: str, trainer: Tensor, sampler: Tensor) -> float:
        failed = f"vllm: the weights of update {self._policy.version} failed to sync"
        difference = _distance(trainer, sampler)
        earlier = ((_distance(then, sampler), version) for version, then in self._history.items())
        distance, version = min(earlier, default=(difference, 0))
        if difference > max(_MOVED, _NEARER * distance):
            held = f"those of update {version}" if version else "the initial ones"
            raise ScoringError(
                f"{failed}: {engine} still holds {held}. Since then the trainer's log-probs have "
                f"moved by {difference:.2g} a token, and vLLM's have not. See vLLM's log."
            )
        if not difference <= self._tolerance:
            raise ScoringError(
                f"{failed}: the log-probs of {engine} differ from the trainer's by "
                f"{difference:.2g} a token, more than vllm.tolerance={self._tolerance:g}. See "
                "vLLM's log for weights that it did not load, and check that it runs the same "
                "architecture. A difference just above the tolerance may be bf16's rounding; if "
                "so, raise it."
            )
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
