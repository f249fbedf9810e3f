"""How the weights are updated, spread over processes and saved."""

from typing import Annotated, Literal

from pydantic import Field

from etude.config.section import Section, Text

_Rate = Annotated[float, Field(ge=0, lt=1)]


class OptimSettings(Section):
    name: Literal["adamw", "adamw_8bit", "muon"] = "adamw"
    """The optimiser of the layers' matrices; AdamW takes the other weights. `adamw_8bit` needs
    bitsandbytes. `muon` is scaled to suit AdamW's learning rates."""
    lr: float = Field(1e-5, gt=0)
    """The peak learning rate. LoRA usually wants about ten times that of full training."""
    betas: tuple[_Rate, _Rate] = (0.9, 0.999)
    """AdamW's decay rates for its two moments."""
    eps: float = Field(1e-8, gt=0)
    """The term that AdamW adds to its denominator."""
    weight_decay: float = Field(0.0, ge=0)
    """Applies to matrices, not to norms and biases."""
    warmup_steps: int = Field(0, ge=0)
    """Steps of linear warm-up."""
    decay: Literal["constant", "linear", "cosine", "wsd"] = "constant"
    """How the learning rate falls towards 0 at the end of the run. `wsd` (warm up, stable, decay)
    holds it, and then lets it fall linearly."""
    decay_share: float = Field(0.2, gt=0, le=1)
    """For `wsd`: the last share of the steps after warm-up, over which it falls."""
    max_grad_norm: float = Field(1.0, ge=0)
    """The gradient is clipped to this norm. 0 turns clipping off."""
    minibatches: int = Field(1, ge=1)
    """Updates that each batch is split into."""
    passes: int = Field(1, ge=1)
    """Times that each batch is gone through. Default: 1; in PPO, 4."""
    activation_checkpointing: bool = False
    """Recompute each layer in backward, to save memory."""
    offload: bool = False
    """Keep the optimiser's state in host memory, and bring it to the device a part at a time for
    each update. The numbers are the same. On a CPU it saves nothing."""
    train_vision: bool = False
    """Train the vision tower and its projector too. With LoRA, adapt their linear layers."""
    token_budget: int | None = Field(None, ge=1)
    """Tokens per micro-batch beyond its first prompt. It changes only speed, memory and rounding.
    Default: from total memory."""

    def unused(self) -> dict[str, str]:
        return {} if self.decay == "wsd" else {"decay_share": "optim.decay is not 'wsd'"}


class ParallelSettings(Section):
    """Accepted in a single process too, so that one config serves at any size."""

    shard_size: int | None = Field(None, ge=1)
    """The processes that one copy of the weights is sharded over. It must divide their number; 1
    gives each a whole copy. Default: all."""
    context: int = Field(1, ge=1)
    """The processes that split the tokens of each episode, for episodes too long for one."""
    tensor: int = Field(1, ge=1)
    """The processes that split each layer's matrices, for layers too large for one. They split the
    tokens too, so `context` times `tensor` must divide the number of processes."""
    experts: int = Field(1, ge=1)
    """The processes that a mixture's experts are dealt out to. Tokens travel to their experts,
    which are then never gathered. It must divide the experts, and `shard_size`."""
    timeout: float = Field(3600.0, ge=1)
    """Seconds that a process waits for the others."""


class CheckpointSettings(Section):
    every: int = Field(50, ge=0)
    """Steps between checkpoints, besides the one at the end. 0 leaves only that."""
    keep: int = Field(2, ge=1)
    """How many of the latest to keep."""
    background: bool = True
    """Go on training while a checkpoint is written, from a copy in host memory."""
    best: Text = "auto"
    """Also keep the step that is best by this `eval/` metric. `auto` is the score, or else the
    teacher's KL or the loss; `none` turns it off. Names that end in `loss` or `kl`, or are given a
    `-` in front, are minimised."""
