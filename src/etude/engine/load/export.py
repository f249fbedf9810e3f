"""Write a model as a folder that plain transformers and vLLM load."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from etude.engine.load.classifier import as_classifier
from etude.engine.load.published import find_file
from etude.engine.load.source import Source
from etude.engine.load.stored_rounding import Rounding
from etude.engine.load.writing import Weights, save_model


def write_model(
    folder: Path, module: Any, weights: Weights, source: Source, origin: str, head: Tensor | None
) -> None:
    """Save the published `weights` of `module`, with the tokenizer and processor of `source`.

    Layers that transformers does not load are copied from the model `origin`. With a `head`, the
    folder becomes a sequence classifier, and so does an `adapter/` that is already in it.
    """
    save_model(folder, module, _with_drafting_layers(module, weights, origin))
    Rounding().write(folder)
    source.save_processing(folder)
    if head is not None:
        as_classifier(folder, head, source.tokenizer.pad_token_id)


def _with_drafting_layers(module: Any, weights: Weights, origin: str) -> Weights:
    """Add the layers for speculative decoding (MTP), which a server looks for beside the rest."""
    saved = set()
    for name, weight in weights:
        saved.add(name)
        yield name, weight
    # The other names that transformers skips are old buffers, or a tower that its class lacks.
    skipped = [
        p for p in module._keys_to_ignore_on_load_unexpected or () if re.search("mtp|layers", p)
    ]
    original = _files(origin) if skipped else {}
    if saved - original.keys():  # it is saved as another class
        return
    names = [n for n in sorted(original.keys() - saved) if any(re.search(p, n) for p in skipped)]
    tensors = {name: _tensor(origin, original[name], name) for name in names}
    # They may be in FP8, which the export's config does not say.
    if not any(tensor.is_floating_point() and tensor.itemsize == 1 for tensor in tensors.values()):
        yield from tensors.items()


def _files(place: str) -> dict[str, str]:
    """The file that holds each tensor."""
    if single := find_file(place, SAFE_WEIGHTS_NAME):
        with safe_open(single, "pt") as opened:
            return dict.fromkeys(opened.keys(), SAFE_WEIGHTS_NAME)
    index = find_file(place, SAFE_WEIGHTS_INDEX_NAME)
    return dict(json.loads(index.read_bytes())["weight_map"]) if index else {}


def _tensor(place: str, file: str, name: str) -> Tensor:
    with safe_open(cached_file(place, file) or "", "pt") as opened:
        tensor: Tensor = opened.get_tensor(name)
    return tensor
