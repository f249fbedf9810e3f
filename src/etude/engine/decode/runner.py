"""The model runner: it turns a schedule into forward passes, and draws a token for each row."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from etude.engine.attention.kv_cache import ChunkedPrefill, DecodeStep, Extent, KVCache, Prefill
from etude.engine.attention.tree import TokenSequence, Tree, pack_micro_batches
from etude.engine.decode.draw import draw
from etude.engine.decode.params import SamplingParams
from etude.engine.decode.request import Prefix
from etude.engine.decode.scheduler import Chunk, Schedule
from etude.engine.decode.slots import Sequence
from etude.engine.device import fusing
from etude.engine.device.graphs import Graphs, StaticBuffers
from etude.engine.model.forward import Model

# A decode step's inputs are [rows, 6]: the token, `DecodeStep`'s four indices, and the position.
_GROUP_INDEX = 2


@dataclass
class Workspace:
    """CUDA graphs and the tensors that they read. A session may leave them for the next."""

    graphs: Graphs = field(default_factory=Graphs)
    weights: StaticBuffers = field(default_factory=dict)  # copies that are laid out for decoding
    cache: KVCache = field(default_factory=KVCache)
    route_columns: int = 0  # how many columns of a step's output name a mixture's chosen experts

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.weights.values(), *self.cache.tensors()))


class ModelRunner:
    def __init__(self, model: Model, sampling: SamplingParams, workspace: Workspace) -> None:
        self._model, self._sampling, self._workspace = model, sampling, workspace
        self._cache = workspace.cache
        tensors = *model.module.parameters(), *model.module.buffers(), *workspace.weights.values()
        self._addresses = [tensor.data_ptr() for tensor in tensors]

    def run(self, schedule: Schedule) -> tuple[list[list[float]], list[bytes]]:
        """Return `draw`'s row for each running sequence, and its experts if those are recorded."""
        if schedule.starting:
            self._prefill(schedule.prefixes)
            self._start(schedule.starting, schedule.prefixes.get(()))
        for chunks in schedule.chunks:
            self._prefill_chunks(chunks)
        output = self._decode(schedule).cpu()[: len(schedule.running)]  # the step's only read-back
        columns = self._workspace.route_columns
        routes = output[:, :columns].numpy().astype(np.int16) if columns else ()
        return output[:, columns:].tolist(), [route.tobytes() for route in routes]

    def _prefill(self, slots: dict[Prefix, int]) -> None:
        """Compute new prefixes into their slots, as prefix trees of a micro-batch each."""
        units = [[TokenSequence(prefix)] for prefix in slots if prefix]
        for numbers in pack_micro_batches(units, self._model.token_budget, padded=False):
            tree = Tree([units[number][0] for number in numbers])
            layout = partial(Prefill, self._cache, [slots[s.tokens] for s in tree.sequences])
            self._model.forward_tree(tree, layout)

    def _start(self, sequences: list[Sequence], empty_prefix_slot: int | None) -> None:
        """Have each suffix go on from its prefix's recurrent states and last position."""
        self._cache.fork_states(
            [s.prefix_slot for s in sequences], [s.slot for s in sequences], empty_prefix_slot
        )
        prefixes = {sequence.prefix_slot: sequence.request.prefix for sequence in sequences}
        ends = {slot: len(ids) + self._model.vision.shift(ids) for slot, ids in prefixes.items()}
        for sequence in sequences:
            sequence.first_position = ends[sequence.prefix_slot]

    def _prefill_chunks(self, chunks: list[Chunk]) -> None:
        model = self._model
        tokens = [s.cached[n] for s, span in chunks for n in span]
        positions = [s.first_position + n for s, span in chunks for n in span]
        extents = [Extent(s.prefix_slot, len(s.request.prefix), s.slot, span) for s, span in chunks]
        layout = ChunkedPrefill(self._cache, extents, model.hardware.device)
        model.forward_flat(model.tensor(tokens), model.tensor(positions), layout)

    def _decode(self, schedule: Schedule) -> Tensor:
        """Read the last token of each running sequence, and draw its next."""
        running, device = schedule.running, self._model.hardware.device
        rows = [*map(_decode_inputs, running)]
        uniforms = np.stack([s.request.uniforms[s.request.drawn] for s in running])
        if not self._model.path.graph:
            _, prefix_slot, _, prefix_length, length, _ = map(max, zip(*rows, strict=True))
            in_use = prefix_slot + 1, max(1, prefix_length), length + 1
            inputs = self._model.tensor(rows)
            return self._forward(inputs, torch.from_numpy(uniforms).to(device), in_use)
        rows += [(0, 0, -1, 0, length, length) for length in schedule.padding]
        uniforms = np.pad(uniforms, ((0, len(schedule.padding)), (0, 0)), constant_values=1)
        graphs = self._workspace.graphs
        graphs.invalidate_if_changed((self._addresses, self._cache.shape, self._sampling))
        return graphs.replay(
            self._forward, self._warm_up, device, torch.tensor(rows), torch.from_numpy(uniforms)
        )

    def _forward(
        self, inputs: Tensor, uniforms: Tensor, in_use: tuple[int, int, int] | None = None
    ) -> Tensor:
        model = self._model
        tokens, *_, positions = inputs.T
        layout = DecodeStep(self._cache, inputs.T[1:-1], in_use)
        with model.routing.recording() as record:
            hidden = model.forward_flat(tokens, positions, layout)
        drawing = fusing.compiled(draw) if model.path.fused else draw
        drawn = drawing(model.head, model.head.project(hidden), uniforms, self._sampling)
        if not record.chosen:
            return drawn
        self._workspace.route_columns = (routes := record.routes()).shape[1]
        return torch.cat([routes.float(), drawn], 1)

    def _warm_up(self, inputs: Tensor, uniforms: Tensor) -> None:
        """Run a step with every row marked as padding, so that no recurrent state advances."""
        self._forward(inputs.index_fill(1, inputs.new_tensor([_GROUP_INDEX]), -1), uniforms)


def _decode_inputs(sequence: Sequence) -> tuple[int, ...]:
    request, length = sequence.request, len(sequence.cached)
    indices = sequence.prefix_slot, sequence.group_index, len(request.prefix), length
    return request.last_token, *indices, sequence.first_position + length
