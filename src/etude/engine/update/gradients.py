"""Accumulate the gradient of some losses over episodes, however they are cut and spread."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from etude.engine.attention.recompute import recomputed_activations
from etude.engine.attention.shared_prefix import SharedPrefix
from etude.engine.attention.tree import TokenSequence, pack_micro_batches
from etude.engine.mesh import Mesh
from etude.engine.model.forward import DUMMY_SEQUENCE, Model
from etude.engine.model.head import gradient_of
from etude.engine.model.routing import RoutingRecord
from etude.engine.parallel.sharding import is_sharded
from etude.engine.update.batch import Batch, ChunkRows, PendingOutputs, Tokens
from etude.episode import Episode, Group, flatten
from etude.errors import InputError, TrainingError
from etude.metrics import Metrics

Unit = Literal["token", "episode", "group"]


def check_unit(unit: str) -> None:
    if unit not in get_args(Unit):
        raise InputError(f"A method's unit is 'token', 'episode' or 'group', not {unit!r}.")


def _token_count(episode: Episode) -> float:
    return episode.token_count


@dataclass(frozen=True)
class Loss:
    """`total` returns a sum, which is divided by `count` summed over the update and all ranks."""

    total: Callable[[Batch], Tensor]
    count: Callable[[Episode], float] = _token_count
    name: str | None = None  # also logged apart, as loss/<name>

    def scaled(self, weight: float, name: str | None = None) -> "Loss":
        return Loss(lambda batch: weight * self.total(batch), self.count, name or self.name)


@dataclass(frozen=True)
class Objective:
    losses: Sequence[Loss]
    temperature: float = 1.0
    unit: Unit = "token"  # what a loss must see whole
    # An episode whose loss is identically 0 is counted, but not run.
    has_signal: Callable[[Episode], bool] = lambda _: True

    def __post_init__(self) -> None:
        check_unit(self.unit)
        if not (
            isinstance(self.losses, Sequence) and all(isinstance(x, Loss) for x in self.losses)
        ):
            raise TrainingError("losses() must return a list, as in [etude.Loss(total)].")


def accumulate(
    model: Model, objective: Objective, groups: Sequence[Group], metrics: Metrics
) -> bool:
    """Add the losses' gradient to the parameters, or just measure them under `no_grad`.

    Returns whether any rank had anything to run.
    """
    episodes = [episode for episode in flatten(groups) if episode.token_count]
    local = [sum(map(loss.count, episodes)) for loss in objective.losses]
    counts = [sum(column) for column in zip(*model.peers.gather(local), strict=True)]
    terms = [(loss, count) for loss, count in zip(objective.losses, counts, strict=True) if count]

    units = groups if objective.unit == "group" else [[episode] for episode in episodes]
    balance = model.routing.balance * torch.is_grad_enabled()
    signal = (lambda _: True) if balance else objective.has_signal
    units = [u for u in units if terms and any(e.token_count and signal(e) for e in u)]
    if balance:
        balance /= max(1, sum(model.peers.gather(sum(map(_token_count, episodes)))))
    lines = [_lines(unit) for unit in units]
    batches = model.peers.equalize(
        pack_micro_batches(lines, model.token_budget, padded=model.path.padded)
    )

    notes = PendingOutputs(model.version if torch.is_grad_enabled() else None)
    joined = [[line for n in numbers for line in lines[n]] for numbers in batches]
    with model.at_work(), _embedding_by_rows(model) if batches else nullcontext():
        for number, trunk in enumerate(model.on_trunks(joined)):
            some = flatten([units[n] for n in batches[number]])
            _run(model, objective, terms, balance, some, trunk, notes)
    if torch.is_grad_enabled() and {*model.peers.concat([*notes.had_gradient])} == {False}:
        raise TrainingError(
            "The loss has no gradient. Build it from batch.logprobs, full_logprobs, hidden or "
            "over_vocabulary, without detaching them; old_logprobs has none."
        )
    _apply(notes, metrics)
    if model.routing.routers and torch.is_grad_enabled():
        _log_load(notes.loads, metrics, model.peers)
    names = {name for loss in objective.losses for name in _metric_names(loss)}
    for name in names | ({"loss/balance"} if balance else set()):
        metrics.add(name, 0, 1 / model.peers.size)  # a mean over updates, a sum over ranks
    return bool(batches)


@contextmanager
def _embedding_by_rows(model: Model) -> Iterator[None]:
    """Add to only the rows that were read. A CPU is slow to get fresh memory for a whole table."""
    table = model.module.get_input_embeddings()
    plain = isinstance(table, nn.Embedding) and not (table.sparse or is_sharded(model.root))
    if not (
        plain and table.weight.is_cpu and table.weight.requires_grad and torch.is_grad_enabled()
    ):
        yield
        return
    gradient_of(table.weight)  # which stays dense
    table.sparse = True
    try:
        yield
    finally:
        table.sparse = False


def _lines(episodes: Sequence[Episode]) -> list[TokenSequence]:
    return [
        TokenSequence.predicting(
            b.task.prompt_ids, b.of(episode.completion_ids), b.of(episode.trainable)
        )
        for episode in episodes
        for b in episode.branches
    ]


def _run(
    model: Model,
    objective: Objective,
    terms: Sequence[tuple[Loss, float]],
    balance: float,
    episodes: list[Episode],
    trunk: SharedPrefix | None,
    notes: PendingOutputs,
) -> None:
    """Forward and backward on one micro-batch."""
    masks = [torch.tensor(episode.trainable, dtype=torch.bool) for episode in episodes]
    spans = [(e, mask.nonzero().squeeze(1)) for e, mask in zip(episodes, masks, strict=True)]

    tokens = Tokens(spans, model.hardware.device)

    @lru_cache(maxsize=1)  # so that a chunk's pieces share other models' projections
    def chunk(start: int, stop: int) -> Tokens:
        return tokens[start:stop]

    def evaluate_piece(rows: slice, piece: slice, hidden: Tensor, projected: Tensor) -> Tensor:
        return evaluate(ChunkRows(chunk(rows.start, rows.stop), piece, projected), hidden)

    def evaluate(covered: Tokens | ChunkRows, hidden: Tensor) -> Tensor:
        batch = Batch(covered, hidden, model.head, objective.temperature, notes)
        values = [_total(loss, batch) / count for loss, count in terms]
        for (loss, _), value in zip(terms, values, strict=True):
            notes.means += [(name, value.detach(), 0) for name in _metric_names(loss)]
        if torch.is_grad_enabled() and hidden.requires_grad:
            notes.had_gradient.add(any(value.requires_grad for value in values))
        return torch.stack(values).sum()

    def forward() -> Tensor:
        with recomputed_activations():
            hidden = model.forward(_lines(episodes) or [DUMMY_SEQUENCE], routed, trunk)
        if not episodes:
            return model.head.project(hidden).sum() * 0
        routing = _routing_loss(routed, balance, episodes, notes) if routed.chosen else 0
        if objective.unit != "token":
            return evaluate(tokens, hidden) + routing
        # Not the loss itself, but a number with its gradient.
        return (hidden * model.head.sum_by_chunks(hidden, evaluate_piece)).sum() + routing

    known = (e.sampled.routes.get(n) for e, numbers in spans for n in numbers.tolist())
    with model.routing.recording(known) as routed:
        total = model.run(forward)
        if total.requires_grad:
            total.backward()


def _routing_loss(
    routed: RoutingRecord, weight: float, episodes: Sequence[Episode], notes: PendingOutputs
) -> Tensor | float:
    notes.loads.append(routed.load())
    if routed.sampled:
        differs = routed.mismatches()
        notes.means.append(("moe/routing_mismatch", differs.sum(), differs.numel()))
    if not weight:
        return 0.0
    loss = weight * routed.imbalance([episode.token_count for episode in episodes])
    notes.means += [(name, loss.detach(), 0) for name in ("loss", "loss/balance")]
    return loss


def _log_load(loads: Sequence[Tensor], metrics: Metrics, peers: Mesh) -> None:
    """A collective. Each figure is a mean over the layers."""
    if every := peers.concat([torch.stack([*loads]).sum(0).cpu()] if loads else []):
        load = torch.stack(every).sum(0)
        metrics.add("moe/max_load", float((load.amax(1) / load.mean(1)).mean()))
        metrics.add("moe/idle_experts", float((load == 0).float().mean()))


def _total(loss: Loss, batch: Batch) -> Tensor:
    total = loss.total(batch)
    if not isinstance(total, Tensor) or total.dim():
        found = f"shape {[*total.shape]}" if isinstance(total, Tensor) else type(total).__name__
        raise TrainingError(
            f"A loss must return a tensor of one number, not {found}. End it with .sum()."
        )
    return total


def _metric_names(loss: Loss) -> list[str]:
    return ["loss", f"loss/{loss.name}"] if loss.name else ["loss"]


def _apply(notes: PendingOutputs, metrics: Metrics) -> None:
    if notes.means:  # one transfer from the device for all of them
        totals = torch.stack([total.float() for _, total, _ in notes.means]).tolist()
        for (name, _, count), total in zip(notes.means, totals, strict=True):
            metrics.add(name, total, count)
    for target, episode, tokens, values in notes.stored:
        tensor = target(episode)
        assert isinstance(tensor, Tensor), "store() writes into a tensor that the episode has"
        tensor[tokens] = values.to(tensor)
