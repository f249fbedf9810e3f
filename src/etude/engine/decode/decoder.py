"""Continuous batching on the fast path: rows leave as their turns end, and others take over."""

from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.engine.attention.kv_cache import (
    CacheShape,
    CatchUp,
    DecodeStep,
    KVCache,
    Prefill,
    Stretch,
)
from etude.engine.attention.tree import TokenSequence, Tree, pack_micro_batches
from etude.engine.decode.draw import Sampling, draw
from etude.engine.decode.request import Ending, Request
from etude.engine.decode.seating import Prompt, Row, Seating
from etude.engine.decode.session import Session
from etude.engine.device.fusing import compiled
from etude.engine.device.graphs import Graphs, StaticBuffers
from etude.engine.device.memory import ModelSize
from etude.engine.device.sizes import MAX_ROWS
from etude.engine.model.forward import Model
from etude.episode import Episode

# A row's token, slot, seat, prompt length, own length and rotary position.
State = tuple[int, int, int, int, int, int]
_SEAT = 2


@dataclass
class Workspace:
    """What one session may leave for the next, so that its graphs need not be captured again."""

    graphs: Graphs = field(default_factory=Graphs)
    weights: StaticBuffers = field(default_factory=dict)  # those that decoding has joined
    cache: KVCache = field(default_factory=lambda: KVCache(CacheShape(0, 0, 0, 0, 0)))
    routed: int = 0  # the columns of a step's result that hold the experts of a mixture

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.weights.values(), *self.cache.tensors()))


class Decoder(Session):
    def __init__(
        self, model: Model, sampling: Sampling, ending: Ending, version: int, kv_budget: int,
        workspace: Workspace,
    ) -> None:  # fmt: skip
        super().__init__(sampling, ending, version)
        self._model, self._workspace = model, workspace
        state = ModelSize.of(model.module).state_tokens(model.hardware.dtype)
        self._seating = Seating(kv_budget, MAX_ROWS[model.hardware.device.type], state)
        self._seating.cache, self._arranged = workspace.cache, False
        tensors = *model.module.parameters(), *model.module.buffers(), *workspace.weights.values()
        self._addresses = [tensor.data_ptr() for tensor in tensors]

    def release(self, episode: Episode) -> None:
        self._seating.release(episode)
        self._arranged = False

    def _work(self, new: list[Request], awaited: Collection[Future[Any]]) -> list[Request]:
        """One token for each live row."""
        seating, workspace = self._seating, self._workspace
        if new:
            seating.add(new)
            workspace.cache = seating.cache
            workspace.graphs.invalidate_if_changed((self._addresses, seating.cache, self.sampling))
        if new or not self._arranged:
            self._prefill(slots := seating.arrange())
            if fresh := [row for row in seating.live if not row.held]:
                places = [row.place or 0 for row in fresh]
                seating.cache.start_rows(places, [row.slot for row in fresh], slots.get(()))
                shifts = {row.slot: row.request.shared for row in fresh}.items()
                starts = {slot: len(ids) + self._model.vision.shift(ids) for slot, ids in shifts}
                for row in fresh:
                    row.start = starts[row.slot]
            self._catch_up()
        drawn = self._step().cpu()
        routes = drawn[:, : workspace.routed].numpy().astype(np.int16)
        for row, result, route in zip(
            seating.live, drawn[:, workspace.routed :].tolist(), routes, strict=False
        ):
            if workspace.routed:
                episode = row.request.episode
                episode.sampled.routes[len(episode.completion_ids)] = route.tobytes()
            row.held.append(row.request.last_token)
            row.request.accept(*result)
        finished = [row.request for row in seating.live if row.request.done]
        self._arranged = not finished
        return finished

    def _prefill(self, slots: Mapping[Prompt, int]) -> None:
        model = self._model
        prompts = [*filter(None, slots)]
        lines = [TokenSequence(prompt) for prompt in prompts]
        for numbers in pack_micro_batches(
            [[line] for line in lines], model.token_budget, padded=False
        ):
            tree = Tree([lines[n] for n in numbers])
            layout = partial(
                Prefill,
                self._seating.cache,
                model.tensor([slots[prompts[n]] for n in numbers]),
                model.tensor([i for path in tree.paths for i in tree.indices(path)]),
                model.tensor([slots[prompts[n]] for n in numbers for _ in prompts[n]]),
                model.tensor([i for n in numbers for i in range(len(prompts[n]))]),
            )
            model.forward_tree(tree, layout)

    def _catch_up(self) -> None:
        """Read in what the live rows have been told since their last turn."""
        model = self._model
        for rows in self._behind():
            stretches: list[Stretch] = []
            tokens: list[int] = []
            positions: list[int] = []
            for row in rows:
                shared, own = len(row.request.shared), row.request.own
                span = range(len(row.held), len(own) - 1)
                stretches.append(Stretch(row.slot, shared, row.place or 0, span))
                tokens += own[span.start : -1]
                positions += (row.start + n for n in span)
                row.held = own[:-1]
            use_flash = model.path.attention == "flash"
            layout = CatchUp(self._seating.cache, stretches, model.hardware.device, use_flash)
            model.forward_flat(model.tensor(tokens), model.tensor(positions), layout)

    def _behind(self) -> Iterator[list[Row]]:
        """The rows that lack some tokens' keys and values, a micro-batch at a time."""
        rows: list[Row] = []
        size = 0
        for row in sorted(self._seating.live, key=lambda row: row.slot):
            if (lacking := len(row.request.own) - 1 - len(row.held)) > 0:
                if rows and size + lacking > self._model.token_budget:
                    yield rows
                    rows, size = [], 0
                rows.append(row)
                size += lacking
        if rows:
            yield rows

    def _step(self) -> Tensor:
        live = self._seating.live
        state = [
            (r.request.last_token, r.slot, r.seat, len(r.request.shared), n, r.start + n)
            for r in live
            for n in [len(r.held)]
        ]
        uniforms = np.stack([row.request.uniforms[row.request.drawn] for row in live])
        if self._model.path.graph:
            return self._replay(state, uniforms)
        _, slot, _, prompt_length, length, _ = map(max, zip(*state, strict=True))
        extent = (slot + 1, max(1, prompt_length), length + 1)
        noise = torch.from_numpy(uniforms).to(self._model.hardware.device)
        return self._forward(self._model.tensor(state), noise, extent)

    def _forward(
        self, state: Tensor, uniforms: Tensor, extent: tuple[int, int, int] | None = None
    ) -> Tensor:
        model, cache = self._model, self._seating.cache
        tokens, *_, positions = state.T
        layout = DecodeStep(cache, state.T[1:-1], model.path.attention == "flash", extent)
        with model.routing.recording() as routed:
            hidden = model.forward_flat(tokens, positions, layout)
        drawing = compiled(draw) if model.path.fused else draw
        drawn = drawing(model.head, model.head.project(hidden), uniforms, self.sampling)
        if not routed.chosen:
            return drawn
        self._workspace.routed = (routes := routed.routes()).shape[1]
        return torch.cat([routes.float(), drawn], 1)  # so that a step is read back at once

    def _replay(self, state: list[State], uniforms: np.ndarray) -> Tensor:
        """Run the step from a graph, of which there is one for each of a few batch sizes."""
        shape = self._seating.cache.shape
        size = shape.rows
        while size >= 64 and size // 2 >= len(state):
            size //= 2
        # The rows that round the batch up write keys too, so those that wait write past their own.
        lengths = [0] * shape.rows
        for row in self._seating.rows.values():
            self._seating.rewind(row, shape.row_tokens - 1)
            lengths[row.place or 0] = len(row.held)
        idle = [(0, 0, -1, 0, length, length) for length in lengths[len(state) : size]]
        uniforms = np.pad(uniforms, ((0, len(idle)), (0, 0)), constant_values=1)
        inputs = torch.tensor(state + idle), torch.from_numpy(uniforms)

        def rehearse(state: Tensor, uniforms: Tensor) -> None:
            """With every row idle, so that no state advances."""
            self._forward(state.index_fill(1, state.new_tensor([_SEAT]), -1), uniforms)

        return self._workspace.graphs.replay(
            self._forward, rehearse, self._model.hardware.device, *inputs
        )
