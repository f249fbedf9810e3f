"""A transformers model, run on etude's fast path or, where that cannot serve it, a padded one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import Any, Literal, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.engine.attention import interface
from etude.engine.attention.recompute import recomputed_activations
from etude.engine.attention.shared_prefix import SharedPrefix, plan_shared_prefixes
from etude.engine.attention.support import rope_switch, survey
from etude.engine.attention.tree import TokenSequence, Tree, pack_micro_batches
from etude.engine.attention.tree_layout import SharedPrefixLayout, TreeLayout
from etude.engine.device.fusing import fused
from etude.engine.device.graphs import StaticBuffers
from etude.engine.device.hardware import Hardware
from etude.engine.device.rounding import computing_in
from etude.engine.model.head import Head, measure_head
from etude.engine.model.logprobs import gather_kept_and_full, gather_logprobs, kept_for, padded_ids
from etude.engine.model.lora import LowRank
from etude.engine.model.routing import Routing, RoutingRecord
from etude.engine.model.vision import Vision
from etude.engine.parallel import sharding
from etude.episode import Episode
from etude.errors import TrainingError

T = TypeVar("T")


@dataclass(frozen=True)
class ComputePath:
    """How a model is run."""

    attention: Literal["flash", "sdpa", "padded"]
    graph: bool = False  # decode steps are replayed from a CUDA graph
    packed: bool = True  # decode steps use rearranged copies of the weights
    pad_prompts: bool = True  # on the padded path, unequal prompts can be sampled together
    fused: bool = False  # element-wise work is compiled

    @property
    def padded(self) -> bool:
        return self.attention == "padded"

    def __str__(self) -> str:
        if self.padded:
            return "padded batches"
        flash = self.attention == "flash"
        extras = {"FlashAttention": flash, "CUDA graph": self.graph, "compiled": self.fused}
        return ", ".join(["prefix tree", *filter(extras.get, extras)])


class Model:
    def __init__(
        self,
        module: Any,
        hardware: Hardware,
        vocabulary: int,
        token_budget: int,
        root: sharding.Root | None = None,
    ) -> None:
        """`root` is given if the module is sharded."""
        self.frozen_sample = b""  # of the weights that do not train, to tell a resumed run's by
        self.module = module.eval()  # for good: dropout would make the first ratio differ from 1
        self.root = root or sharding.Root(module)
        self.hardware = hardware
        self.peers = hardware.mesh.data  # the ranks that run it on other episodes
        self.token_budget = token_budget
        self.vision = Vision(module, hardware)
        self.routing = Routing()
        self.rope_switch = rope_switch(module.config)
        self.shares_trunks = not self.rope_switch  # a trunk alone might be short
        self.version = 0  # optimiser steps taken
        self.path = ComputePath("padded")
        # Wrapped around every forward: how a LoRA policy doubles as its own reference.
        self.mode: Callable[[], AbstractContextManager[object]] = nullcontext
        self._at_work = False
        self.casts: StaticBuffers | None = None  # of the weights, if they are kept between uses
        self.overshot = False  # the checkpoint that it was restored from: see `Rounding`
        # Methods get hidden states in the precision of the weights, to suit layers of their own.
        self._stored_as = module.get_input_embeddings().weight.dtype
        self._plain_attention = module.config._attn_implementation
        self._layers: list[tuple[int, int | None]] = []

        self._output = output = module.get_output_embeddings()
        linear = output.base_layer if (adapter := LowRank.of(output)) else output
        with hardware.autocast(), torch.no_grad():
            plain = type(linear) is nn.Linear
            transform = self.run(partial(measure_head, module, output)) if plain else None
        self.head = Head(hardware, None, vocabulary)
        if transform:
            self.head = Head(hardware, linear, vocabulary, *transform, adapter=adapter)

    @property
    def width(self) -> int:
        """Of the hidden states."""
        if self.head.linear is None:
            return int(self.module.config.get_text_config().vocab_size)
        return self.head.linear.in_features

    @contextmanager
    def whole(self) -> Iterator["Model"]:
        """A collective: this model with all its weights on this rank."""
        yield self

    def set_path(self, path: ComputePath) -> None:
        if not path.padded:
            self._layers = survey(self.module)
        name = self._plain_attention if path.padded else interface.NAME
        self.module.config.get_text_config()._attn_implementation = name
        self.path, self.head = path, replace(self.head, fused=path.fused)

    def map_end_token(self, own: int, other: int) -> None:
        """Report the probability of this model's end token as that of another model's."""
        self.head = replace(self.head, swap=(own, other))

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """In its mode and its precision. Around many forwards, it casts the weights once."""
        with ExitStack() as stack:
            if not self._at_work:
                stack.enter_context(self.mode())
                stack.enter_context(computing_in(self.hardware.dtype, self.module, self.casts))
                stack.enter_context(fused(self.module) if self.path.fused else nullcontext())
                stack.callback(setattr, self, "_at_work", False)
                self._at_work = True
            yield

    def run(self, work: Callable[[], T]) -> T:
        """Call `work`, which may use the body and the head, as one forward of the root."""
        with self.at_work():
            result: T = self.root(work)
            if sharding.is_sharded(self.root) and not torch.is_grad_enabled():
                self.root.reshard()  # type: ignore[operator]  # as no backward will
        return result

    def body(self, **inputs: Any) -> Tensor:
        """The input of the head, [rows, tokens, width]. Call it inside `run`."""
        captured = []

        def intercept(_module: nn.Module, arguments: tuple[Tensor]) -> tuple[Tensor]:
            captured.append(arguments[0])
            return (arguments[0].detach()[:, :0],)

        # The whole model is called, not its decoder, as some change the states before the head.
        with ExitStack() as stack:
            stack.enter_context(self.hardware.autocast())
            if self.head.linear is not None:
                stack.enter_context(self._output.register_forward_pre_hook(intercept))
            logits: Tensor = self.module(**inputs, use_cache=False).logits
        return captured[0] if captured else logits

    def forward_flat(self, tokens: Tensor, positions: Tensor, layout: interface.Layout) -> Tensor:
        """[tokens] → [tokens, width], with `layout` saying who attends to whom."""
        return self.body(
            input_ids=tokens[None],
            position_ids=positions[None],
            etude_layout=layout,
            etude_layers=self._layers,
        ).squeeze(0)

    def tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.hardware.device)

    def forward_tree(
        self,
        tree: Tree,
        wrap: Callable[[TreeLayout], interface.Layout] = lambda layout: layout,
        trunk: SharedPrefix | None = None,
    ) -> Tensor:
        stretches = [(s.span, s.path[-2] if s.path[1:] else None) for s in tree.segments]
        pictured = self.vision.picture(tree.tokens, stretches)
        flash, ahead = self.path.attention == "flash", pictured.ahead if pictured else None
        layout = TreeLayout(tree, self.hardware.device, flash, ahead, trunk)
        positions = self.tensor(tree.positions) + (self.vision.shift(trunk.tokens) if trunk else 0)
        with self.vision.showing(pictured):
            return self.forward_flat(self.tensor(tree.tokens), positions, wrap(layout))

    def on_trunks(
        self, batches: Sequence[Sequence[TokenSequence]]
    ) -> Iterator[SharedPrefix | None]:
        """The trunk of each micro-batch. Asking for the next says that its backward is done."""
        possible = self.shares_trunks and not (self.path.padded or sharding.is_sharded(self.root))
        runs = (
            plan_shared_prefixes(batches, self.token_budget // 8)
            if possible
            else [(range(len(batches)), ())]
        )
        for run, tokens in runs:
            if trunk := SharedPrefix(tokens) if tokens else None:
                with recomputed_activations():
                    self.run(
                        partial(
                            self.forward_tree,
                            Tree([TokenSequence(tokens)]),
                            partial(SharedPrefixLayout, trunk),
                        )
                    )
            yield from repeat(trunk, len(run))
            if trunk:
                trunk.backward()

    @contextmanager
    def padded_inputs(self, rows: Sequence[Sequence[int]]) -> Iterator[dict[str, Tensor]]:
        """For rows of one length, with their images shown to the forwards within."""
        ids, width = self.tensor(rows), len(rows[0])
        stretches = [(range(start, start + width), None) for start in range(0, ids.numel(), width)]
        pictured = self.vision.picture([token for row in rows for token in row], stretches)
        with self.vision.showing(pictured):
            yield {"input_ids": ids, **(pictured.marks(ids) if pictured else {})}

    def forward(
        self,
        lines: Sequence[TokenSequence],
        routed: RoutingRecord | None = None,
        trunk: SharedPrefix | None = None,
    ) -> Tensor:
        """Hidden states of every line's wanted places, end to end. Call it inside `run`."""
        if not (switch := self.rope_switch):
            return self._forward(lines, routed, trunk)
        # A line past LongRoPE's switch would rescale the others, so each kind has its own pass.
        states: dict[int, Tensor] = {}
        unused = []
        for long in (False, True):
            if some := [n for n, line in enumerate(lines) if (len(line) > switch) == long]:
                hidden = self._forward([lines[n] for n in some], routed)
                states |= zip(some, hidden.split([len(lines[n].wanted) for n in some]), strict=True)
            elif sharding.is_sharded(self.root):  # as another rank may have some
                unused.append(self._forward([DUMMY_SEQUENCE])[:0])
        return torch.cat([*(states[n] for n in range(len(lines))), *unused])

    def _forward(
        self,
        lines: Sequence[TokenSequence],
        routed: RoutingRecord | None = None,
        trunk: SharedPrefix | None = None,
    ) -> Tensor:
        tree = None if self.path.padded else Tree(lines, len(trunk.tokens) if trunk else 0)
        width = max(map(len, lines))
        if tree:
            wanted = tree.wanted_indices()
        else:
            wanted = [row * width + n for row, line in enumerate(lines) for n in line.wanted]
        if routed and self.routing.routers:
            routed.expect(wanted, self.hardware.device)
        hidden = self.forward_tree(tree, trunk=trunk) if tree else self._padded_body(lines, width)
        # Lines may want the same place. Of the ways to gather, this one adds up their gradients in
        # a fixed order on both the CPU and CUDA.
        hidden = F.embedding(self.tensor(wanted), hidden)
        return hidden.to(self._stored_as) if self.head.linear else hidden

    def _padded_body(self, lines: Sequence[TokenSequence], width: int) -> Tensor:
        # Padding goes on the right, where no causal layer, recurrent or not, can see it.
        rows = [[*line.tokens] + [0] * (width - len(line)) for line in lines]
        with self.padded_inputs(rows) as inputs:
            mask = torch.ones_like(inputs["input_ids"])
            return self.body(**inputs, attention_mask=mask).flatten(0, 1)

    def hidden_states(
        self, episodes: Sequence[Episode], prompts: Sequence[Sequence[int]] | None = None
    ) -> list[Tensor]:
        """Per episode, the states that predict its tokens: [tokens, width], with no gradient.

        `prompts` puts the completions after other prompts than their tasks' own: one for each
        episode or, where one forks, for each of its branches.
        """
        return self.infer(episodes, lambda hidden, _: hidden.to(self.hardware.dtype), prompts)

    def logprobs(
        self,
        episodes: Sequence[Episode],
        temperature: float,
        prompts: Sequence[Sequence[int]] | None = None,
    ) -> list[Tensor]:
        """Per episode, the log-prob of each of its tokens, with no gradient."""

        def score(hidden: Tensor, some: Sequence[Episode]) -> Tensor:
            return self._over_vocabulary(
                hidden, some, temperature, lambda d, ids, _: gather_logprobs(d, ids)
            )

        return self.infer(episodes, score, prompts)

    def keep_old_logprobs(
        self,
        episodes: Sequence[Episode],
        temperature: float,
        also: Callable[[Tensor], Tensor] = lambda hidden: hidden[:, 0].float(),
    ) -> list[Tensor]:
        """Set each episode's old log-probs. Returns `also(its hidden states)`, a number a token."""

        def score(hidden: Tensor, some: Sequence[Episode]) -> Tensor:
            kept = [ids for e in some for ids in kept_for(e, range(len(e.completion_ids)))]

            def both(distribution: Tensor, ids: Tensor, rows: slice) -> Tensor:
                return gather_kept_and_full(distribution, ids, padded_ids(kept[rows], ids.device))

            logprobs = self._over_vocabulary(hidden, some, temperature, both)
            return torch.cat([logprobs, also(hidden)[:, None]], -1)

        found = self.infer(episodes, score, as_sampled=True)
        for episode, rows in zip(episodes, found, strict=True):
            episode.credit.keep_old_logprobs(rows[:, 0].clone(), rows[:, 1].clone(), self.version)
        return [rows[:, 2] for rows in found]

    def _over_vocabulary(
        self,
        hidden: Tensor,
        episodes: Sequence[Episode],
        temperature: float,
        function: Callable[[Tensor, Tensor, slice], Tensor],
    ) -> Tensor:
        ids = self.tensor([token for episode in episodes for token in episode.completion_ids])
        return torch.cat(
            [
                function(self.head.distribution(hidden[rows], temperature), ids[rows], rows)
                for rows in self.head.chunks(len(ids))
            ]
        )

    @torch.no_grad()
    def infer(
        self,
        episodes: Sequence[Episode],
        finish: Callable[[Tensor, Sequence[Episode]], Tensor],
        prompts: Sequence[Sequence[int]] | None = None,
        *,
        as_sampled: bool = False,
    ) -> list[Tensor]:
        """Per episode, its rows of `finish(a micro-batch's hidden states, its episodes)`.

        With `as_sampled`, the sampler's routing is replayed if the run asks for that.
        """
        branches = [episode.branches for episode in episodes]
        prompts = prompts or [branch.task.prompt_ids for own in branches for branch in own]
        if len(prompts) != sum(map(len, branches)):
            raise TrainingError("Give a prompt for each of the `branches` of each episode.")
        given = iter(prompts)
        lines = [
            [
                TokenSequence.predicting(next(given), branch.of(episode.completion_ids))
                for branch in own
            ]
            for episode, own in zip(episodes, branches, strict=True)
        ]
        results: list[Tensor] = []

        def work(numbers: list[int], own: list[TokenSequence], trunk: SharedPrefix | None) -> None:
            some = [episodes[n] for n in numbers]
            routing = self.routing if as_sampled and self.routing.replay else Routing()
            known = (e.sampled.routes.get(n) for e in some for n in range(len(e.completion_ids)))
            with routing.recording(known) as routed:
                hidden = self.forward(own or [DUMMY_SEQUENCE], routed, trunk)
            if some:
                rows = finish(hidden, some).cpu()
                results.extend(rows.split([len(episode.completion_ids) for episode in some]))

        # With no backward, only one layer's activations are alive at a time.
        budget = self.token_budget * (1 if self.head.linear is None else 2)
        batches = pack_micro_batches(lines, budget, padded=self.path.padded)
        batches = self.peers.equalize(batches) if sharding.is_sharded(self.root) else batches
        joined = [[line for n in numbers for line in lines[n]] for numbers in batches]
        with self.at_work():
            for batch in zip(batches, joined, self.on_trunks(joined), strict=True):
                self.run(partial(work, *batch))
        return results


@contextmanager
def unsharded_heads(models: Sequence[Model]) -> Iterator[None]:
    """Gather sharded heads once, for use outside their own models' forwards."""
    with ExitStack() as stack:
        for model in models:
            stack.enter_context(sharding.gathered(model.root))
        yield


# What a rank with no work runs, so that it takes part in the others' collectives.
DUMMY_SEQUENCE = TokenSequence((0,), (0,))
