"""Images in a forward: each is encoded alone and once, and its rows go into the decoder's input.

Nothing here knows a family. The model is run on an image's own tokens, as far as the call of its
decoder. That call shows the image's rows, their rotary positions and whether they see ahead.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.data.images.processor import Patch, Sight, has_patches
from etude.engine.attention.interface import UnsupportedModelError
from etude.engine.attention.tree_layout import Ahead
from etude.engine.device.hardware import Hardware
from etude.errors import TrainingError

_DEEP = "deepstack_visual_embeds"  # rows that Qwen's models add after their first few layers


def text_side(module: Any) -> nn.Module:
    """All that text reaches."""
    if module.config.get_text_config() is module.config:
        return nn.ModuleList([module])
    parts = module.get_decoder(), module.get_input_embeddings(), module.get_output_embeddings()
    return nn.ModuleList(filter(None, parts))


def tower_of(module: Any) -> list[nn.Parameter]:
    """The other weights: the vision tower, its projector, and any for sound."""
    own = {*map(id, text_side(module).parameters())}
    return [parameter for parameter in module.parameters() if id(parameter) not in own]


@dataclass(frozen=True)
class _Encoded:
    rows: Tensor  # [patches, the input and each layer that adds more, width]
    offsets: Tensor | None  # [patches, axes]: from a patch's place to its rotary positions
    shift: int  # likewise for all that follows the image
    ahead: frozenset[bool]  # whether the layers in which patches see later ones have a window
    types: str | None  # the input by which the model's own masks know the patches


@dataclass(frozen=True)
class ImageInputs:
    """The images of one forward. Places count through all of its rows."""

    places: Tensor
    rows: Tensor
    offsets: Tensor | None  # [axes, every place]
    ahead: Ahead
    types: str | None

    def marks(self, ids: Tensor) -> dict[str, Tensor]:
        """For a forward that makes its own masks."""
        marks = torch.zeros_like(ids).flatten().index_fill(0, self.places, 1).view_as(ids)
        return {self.types: marks} if self.types else {}

    def fill(self, given: dict[str, Any]) -> None:
        """Change the arguments of the decoder."""
        inputs = given["inputs_embeds"]
        first, *deeper = self.rows.to(inputs.dtype).unbind(1)
        given["inputs_embeds"] = (
            inputs.flatten(0, 1).index_copy(0, self.places, first).view_as(inputs)
        )
        if deeper:
            mask = inputs.new_zeros(inputs.shape[:2], dtype=torch.bool)
            mask.view(-1)[self.places] = True
            given |= {"visual_pos_masks": mask, _DEEP: deeper}

    def move(self, given: dict[str, Any], *, later: bool) -> None:
        """Likewise. `later` tokens follow the last of each row."""
        if self.offsets is None:
            return
        rows, length, _ = given["inputs_embeds"].shape
        offsets = self.offsets.unflatten(1, (rows, -1))[..., -1 if later else 0 :]
        if (positions := given.get("position_ids")) is None:
            positions = torch.arange(length, device=offsets.device)
        # Before its axes, a model may have each token's plain place.
        spare = len(positions) - len(offsets) if positions.dim() == 3 else 0
        given["position_ids"] = positions + F.pad(offsets, (0, 0, 0, 0, max(0, spare), 0))


class _Reached(Exception):
    """Carries the arguments of the decoder, which is not run."""


@dataclass(frozen=True)
class Vision:
    module: Any
    hardware: Hardware
    tower: object = None  # the same for models that have the same frozen one; None if it has none
    learns: bool = False

    def _encoded(self, sight: Sight, *, rows: bool = True) -> _Encoded:
        if self.tower is None:
            raise TrainingError(
                f"A prompt has an image, which {type(self.module).__name__} cannot see."
            )
        key = self.tower, self.learns
        if key in sight.encoded and not (rows and self.learns):
            known: _Encoded = sight.encoded[key]
            return known
        with nullcontext() if self.learns else torch.no_grad():
            encoded = self._encode(sight)
        kept = torch.empty(0) if self.learns else encoded.rows.cpu()
        sight.encoded[key] = replace(encoded, rows=kept)
        return encoded

    def _encode(self, sight: Sight) -> _Encoded:
        inputs = {
            name: value.to(self.hardware.device) if isinstance(value, Tensor) else value
            for name, value in sight.inputs().items()
        }
        given = self._call_of_decoder(inputs)
        ids = inputs["input_ids"][0]
        places = (ids == sight.processor.patch_id).nonzero()[:, 0]
        rows = torch.stack([given["inputs_embeds"][0, places], *(given.get(_DEEP) or ())], 1)
        offsets, shift = None, 0
        if (positions := given.get("position_ids")) is not None and positions.dim() == 3:
            offsets = (positions[-3:, 0, places] - places).T.cpu()
            shift = int(positions[-3:].max()) + 1 - len(ids)
        masks = given.get("attention_mask")
        masks = masks if isinstance(masks, Mapping) else {"full": masks, "sliding": masks}
        ahead = frozenset(
            "sliding" in kind
            for kind, mask in masks.items()
            if mask is not None and mask.dim() == 4 and len(places) > 1
            if mask[0, 0, places[0], places[1]] == 0
        )
        types = next((name for name in inputs if name.endswith("token_type_ids") and ahead), None)
        return _Encoded(rows, offsets, shift, ahead, types)

    def _call_of_decoder(self, inputs: Mapping[str, Any]) -> Any:
        def stop(_module: nn.Module, _arguments: object, keywords: object) -> None:
            raise _Reached(keywords)

        config, decoder = self.module.config.get_text_config(), self.module.get_decoder()
        usual, config._attn_implementation = config._attn_implementation, "eager"  # for its masks
        try:
            with (
                self.hardware.autocast(),
                decoder.register_forward_pre_hook(stop, with_kwargs=True),
            ):
                self.module(**inputs, use_cache=False)
        except _Reached as reached:
            if reached.args[0].get("inputs_embeds") is not None:
                return reached.args[0]
        finally:
            config._attn_implementation = usual
        raise UnsupportedModelError("its images do not go into its decoder as tokens")

    def shift(self, tokens: Sequence[int]) -> int:
        """From the place of what follows these tokens to its rotary position."""
        firsts = (token for token in tokens if type(token) is Patch and not token.number)
        return sum(self._encoded(first.sight, rows=False).shift for first in firsts)

    def picture(
        self, tokens: Sequence[int], stretches: Sequence[tuple[range, int | None]]
    ) -> ImageInputs | None:
        """`stretches` cover the tokens. Each has the number of the one that it follows, if any."""
        if not has_patches(tokens):
            return None
        patches = {place: token for place, token in enumerate(tokens) if type(token) is Patch}
        sights = dict.fromkeys(patch.sight for patch in patches.values())
        encoded = {sight: self._encoded(sight) for sight in sights}
        starts, total = {}, 0
        for sight in sights:
            starts[sight], total = total, total + sight.size
        picks = torch.tensor([starts[patch.sight] + patch.number for patch in patches.values()])
        device, every = self.hardware.device, [*encoded.values()]
        table = torch.cat([each.rows.to(device) for each in every])
        rows = F.embedding(picks.to(device), table.flatten(1)).view(-1, *table.shape[1:])

        places, offsets = torch.tensor([*patches]), None
        if own := [each.offsets for each in every if each.offsets is not None]:
            shifts = torch.zeros(len(tokens), dtype=torch.long)
            after: list[int] = []
            for span, parent in stretches:
                shift = 0 if parent is None else after[parent]
                shifts[span.start : span.stop] = shift
                for place in filter(patches.__contains__, span):
                    if patches[place].number == (sight := patches[place].sight).size - 1:
                        shifts[place + 1 : span.stop] = shift = shift + encoded[sight].shift
                after.append(shift)
            spread = shifts[:, None].repeat(1, own[0].shape[1])
            offsets = spread.index_add(0, places, torch.cat(own)[picks]).T.to(device)
        ahead = Ahead([*_runs(patches)], every[0].ahead)
        return ImageInputs(places.to(device), rows, offsets, ahead, every[0].types)

    @contextmanager
    def showing(self, pictured: ImageInputs | None) -> Iterator[None]:
        """Around one forward, or around a generation, whose later forwards have no images."""
        if pictured is None:
            yield
            return
        later = False

        def show(_module: nn.Module, arguments: Any, given: dict[str, Any]) -> Any:
            nonlocal later
            if not later:
                pictured.fill(given)
            pictured.move(given, later=later)
            later = True
            return arguments, given

        with self.module.get_decoder().register_forward_pre_hook(show, with_kwargs=True):
            yield


def _runs(patches: Mapping[int, Patch]) -> Iterator[range]:
    """The places of an image's patches that adjoin. No line leaves a tree within one."""
    start = None
    for place, patch in patches.items():
        start = place if start is None else start
        following = patches.get(place + 1)
        if not (following is not None and following.number == patch.number + 1):
            yield range(start, place + 1)
            start = None
