"""Keep vLLM's weights those of the policy, and show that they are."""

import secrets
import shutil
from collections import deque
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn.functional import l1_loss

from etude.engine.device.rounding import cast, is_cast
from etude.engine.load.policy import Policy
from etude.engine.load.writing import Weights, as_published
from etude.engine.model.logprobs import gather_logprobs
from etude.engine.model.scoring import Targets, infer
from etude.engine.vllm.backend import Backend, VllmPlan
from etude.episode import Episode, Task
from etude.errors import ScoringError, first_line

_PROBE = (
    "A study is a short piece that trains one skill. Play it slowly at first, then a little "
    "faster each day.\n\nQuestion: If a pupil plays 12 bars a minute, how many does she play in "
    "a quarter of an hour?\nAnswer: 12 * 15 = 180 bars.\n\ndef bars(minutes):\n"
    "    return 12 * minutes\n"
)
_PROBE_TOKENS = 96
_MOVED = 1e-5  # nats a token; a change of less may be fp32's rounding
_NEARER = 3  # vLLM holds an earlier version if it is so many times nearer to that one


class WeightSync:
    def __init__(self, policy: Policy, plan: VllmPlan, backend: Backend, folder: Path) -> None:
        self.version: int | None = None  # that vLLM is known to hold
        self.share: float | None = None  # of the model's bytes, that this rank last sent a server
        self.policy, self.plan, self.backend, self._folder = policy, plan, backend, folder
        usual_tolerance = 0.01 if plan.hardware.dtype == torch.float32 else 0.1
        self._tolerance = plan.settings.tolerance or usual_tolerance
        self.mesh, self._skeleton = policy.hardware.mesh, plan.source.skeleton()
        self._aliases: dict[str, str] = self._skeleton.all_tied_weights_keys if plan.untied else {}
        fresh = secrets.token_hex(4), backend.first_number - 1
        self._name, self._number = self.mesh.broadcast(fresh)
        length = min(_PROBE_TOKENS, plan.context - 1) if plan.context else _PROBE_TOKENS
        self._probe = plan.source.tokenizer.encode(_PROBE)[:length]
        self._history: dict[int, Tensor] = {}  # the trainer's scores of the probe, by version

    def send(self) -> float:
        """Send the policy's weights and `check` them. This is a collective."""
        self.version, self.share, self._number = None, None, self._number + 1
        tag = f"etude-{self._name}-{self._number}-{self.policy.version}"
        with self.mesh.together():
            try:
                # A new adapter is zero, so the first sync sends its base, whatever vLLM had.
                if self.plan.adapter and self._history:
                    self._send_adapter(tag)
                else:
                    self._send_weights(tag)
            except (OSError, SafetensorError) as error:
                problem = f"cannot write the weights to {self._folder}. ({first_line(error)})"
                raise ScoringError(f"vllm.folder: {problem}") from error
        difference, self.version = self.check(), self.policy.version
        return difference

    def _send_weights(self, tag: str) -> None:
        weights = self.policy.whole_weights()
        try:
            published = as_published(self._skeleton, self._rounded(weights))
            self.share = self.backend.load_weights(published, tag)
        finally:
            deque(weights, 0)  # a rank that stopped gathering would hang the others

    def _rounded(self, weights: Weights) -> Weights:
        for name, weight in weights:
            names = [name, *(alias for alias, target in self._aliases.items() if target == name)]
            is_rounded = is_cast(self._skeleton, name, weight)
            dtype = self.policy.hardware.dtype if is_rounded else weight.dtype
            yield from dict.fromkeys(names, cast(weight, dtype)).items()

    def _send_adapter(self, tag: str) -> None:
        folder = self._folder / f"adapter-{self._number}"
        if not (self.backend.shared and self.mesh.rank):
            # A request that was on its way during the pause makes vLLM read the last one again.
            shutil.rmtree(self._folder / f"adapter-{self._number - 2}", ignore_errors=True)
            self.policy.save_adapter(folder)
        self.backend.load_adapter(folder, tag)

    def check(self) -> float:
        """Return the two sides' mean difference in log-probs, or raise. This is a collective.

        One update moves log-probs by less than the tolerance, so agreement alone would pass old
        weights. vLLM's must also be no nearer to an earlier version's than rounding explains.
        """
        trainer, differences = self._score(), [0.0]
        with self.mesh.together():
            scores = self.backend.score(self._probe)
            if trainer.isfinite().all():  # or the policy has diverged, which sampling will say
                differences += [self._compare(x, trainer, torch.tensor(scores[x])) for x in scores]
        self._history.setdefault(self.policy.version, trainer)
        return self.mesh.broadcast(max(differences))

    def _compare(self, engine: str, trainer: Tensor, sampler: Tensor) -> float:
        failed = f"vllm: the weights of update {self.policy.version} failed to sync"
        difference = l1_loss(trainer, sampler).item()
        earlier = ((l1_loss(then, sampler).item(), n) for n, then in self._history.items())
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
        policy, ids = self.policy, self._probe
        episode = Episode(Task("", prompt_ids=(ids[0],)), completion_ids=ids[1:])
        head = replace(policy.head, vocabulary=1 << 24)  # a prompt is scored with the padding rows

        def logprobs(hidden: Tensor, targets: Targets) -> Tensor:
            return gather_logprobs(head.logits(hidden, 1.0).logprobs, policy.tensor(targets.ids))

        return infer(policy, [episode], logprobs)[0]
