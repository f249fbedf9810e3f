"""Continuous batching on the fast path: rows leave as they finish, and waiting ones take over."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from etude.engine.attention.kv_cache import CacheShape, DecodeStep, KVCache, Prefill
from etude.engine.attention.tree import Line, Tree, cut
from etude.engine.decode.draw import Sampling, draw
from etude.engine.decode.request import Request
from etude.engine.model.forward import Model

Prompt = tuple[int, ...]


@dataclass(frozen=True)
class _Row:
    request: Request
    slot: int  # its prompt's place in the cache
    seat: int  # its place among the rows of that prompt


def plan_cache(requests: Sequence[Request], kv_budget: int, max_rows: int) -> CacheShape:
    """As many rows as fit in `kv_budget` tokens at their longest, so none is ever evicted."""
    sharing = Counter(request.prompt for request in requests)
    prompt_tokens = max(1, max(map(len, sharing)) - 1)
    row_tokens = max(request.limit for request in requests)
    per_prompt = len(requests) // len(sharing)

    def prompts(rows: int) -> int:
        # Twice what full groups need, as a group's last row holds on to its prompt.
        return min(len(sharing), rows, 2 * -(-rows // per_prompt))

    rows = min(len(requests), max_rows)
    while rows > 1 and rows * row_tokens + prompts(rows) * prompt_tokens > kv_budget:
        rows -= 1
    return CacheShape(
        prompts(rows), prompt_tokens, rows, row_tokens, min(rows, max(sharing.values()))
    )


class Decoder:
    """Runs some requests to their end. Live rows always fill the first slots of the cache."""

    def __init__(
        self, model: Model, requests: Sequence[Request], sampling: Sampling, shape: CacheShape
    ) -> None:
        self._model, self._sampling = model, sampling
        self._cache = KVCache(shape)
        self._waiting = deque(requests)
        self._unfinished = Counter(request.prompt for request in requests)
        self._rows: list[_Row] = []
        self._slots: dict[Prompt, int] = {}
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor, Tensor]] = {}

    def run(self) -> None:
        while self._waiting or self._rows:
            self._prefill(self._admit())
            for row, result in zip(self._rows, self._step(), strict=False):
                row.request.accept(*result)
            self._retire()

    def _admit(self) -> list[Prompt]:
        """Seat waiting requests while there is room. Returns the prompts that are new."""
        shape, new = self._cache.shape, []
        while self._waiting and len(self._rows) < shape.rows:
            prompt = self._waiting[0].prompt
            if prompt not in self._slots:
                free = set(range(shape.prompts)).difference(self._slots.values())
                if not free:
                    break
                self._slots[prompt] = min(free)
                new.append(prompt)
            slot = self._slots[prompt]
            seats = set(range(shape.seats)) - {row.seat for row in self._rows if row.slot == slot}
            self._rows.append(_Row(self._waiting.popleft(), slot, min(seats)))
        return new

    def _retire(self) -> None:
        for number in reversed(range(len(self._rows))):
            request = self._rows[number].request
            if not request.done:
                continue
            last = self._rows.pop()
            if number < len(self._rows):
                self._cache.move_row(len(self._rows), number, last.request.drawn)
                self._rows[number] = last
            self._unfinished[request.prompt] -= 1
            if not self._unfinished[request.prompt]:
                del self._slots[request.prompt]

    def _prefill(self, prompts: list[Prompt]) -> None:
        """All but each prompt's last token, which its rows feed as their first."""
        model = self._model
        prompts = [prompt for prompt in prompts if len(prompt) > 1]
        lines = [Line(prompt[:-1]) for prompt in prompts]
        for numbers in cut([[line] for line in lines], model.token_budget, padded=False):
            tree = Tree([lines[n] for n in numbers])
            layout = Prefill(
                self._cache,
                model.tree_attention(tree),
                model.tensor([i for path in tree.paths for i in tree.indices(path)]),
                model.tensor([self._slots[prompts[n]] for n in numbers for _ in lines[n].context]),
                model.tensor([i for line in tree.lines for i in range(len(line))]),
            )
            model.flat_body(model.tensor(tree.tokens), model.tensor(tree.positions), layout)

    def _step(self) -> list[list[float]]:
        state = [
            (r.request.last_token, r.slot, r.seat, len(r.request.prompt) - 1, r.request.drawn)
            for r in self._rows
        ]
        uniforms = np.stack([row.request.uniforms[row.request.drawn] for row in self._rows])
        if self._model.path.graph:
            return self._replay(state, uniforms).tolist()
        _, slot, _, prompt_length, length = map(max, zip(*state, strict=True))
        extent = (slot + 1, max(1, prompt_length), length + 1)
        noise = torch.from_numpy(uniforms).to(self._model.hardware.device)
        return self._forward(self._model.tensor(state), noise, extent).tolist()

    def _forward(
        self, state: Tensor, uniforms: Tensor, extent: tuple[int, int, int] | None
    ) -> Tensor:
        model = self._model
        tokens, _, _, prompt_length, length = state.T
        layout = DecodeStep(self._cache, state.T[1:], model.path.attention == "flash", extent)
        hidden = model.flat_body(tokens, prompt_length + length, layout)
        return draw(model.head, model.head.project(hidden), uniforms, self._sampling)

    def _replay(self, state: list[tuple[int, int, int, int, int]], uniforms: np.ndarray) -> Tensor:
        """Run the step from a CUDA graph. There is one for each of a few batch sizes."""
        size = self._cache.shape.rows
        while size >= 64 and size // 2 >= len(state):
            size //= 2
        idle = size - len(state)
        state_now = torch.tensor(state + [(0, 0, -1, 0, 0)] * idle)
        uniforms_now = torch.from_numpy(np.pad(uniforms, ((0, idle), (0, 0)), constant_values=1))
        if size not in self._graphs:
            inputs = state_now.cuda(), uniforms_now.cuda()
            # A real run first, which allocates the cache. Running a step twice changes nothing.
            self._forward(*inputs, None)
            graph = torch.cuda.CUDAGraph()
            # Restores the stream even when a failed capture does not.
            with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
                output = self._forward(*inputs, None)
            self._graphs[size] = (graph, *inputs, output)
        graph, state_input, uniforms_input, output = self._graphs[size]
        state_input.copy_(state_now)
        uniforms_input.copy_(uniforms_now)
        graph.replay()
        return output
