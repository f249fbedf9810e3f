"""Write a model as a folder that plain transformers and vLLM load."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from etude.engine.load.classifier import as_classifier
from etude.engine.load.published import find_file
from etude.engine.load.source import Source
from etude.engine.load.stored_rounding import Rounding


def write_model(
    folder: Path, module: Any, source: Source, origin: str = "", head: Tensor | None = None
) -> None:
    """Save `module`, whose weights are final, with the tokenizer and processor of `source`.

    Layers that transformers does not load are copied from the model `origin`. With a `head`, the
    folder becomes a sequence classifier, and so does an `adapter/` that is already in it.
    """
    module.save_pretrained(folder)
    Rounding().write(folder)
    _copy_drafting_layers(module, origin, folder)
    source.save_processing(folder)
    if head is not None:
        as_classifier(folder, head, source.tokenizer.pad_token_id)


def _copy_drafting_layers(module: Any, origin: str, folder: Path) -> None:
    """Add the layers for speculative decoding (MTP), which a server looks for in `folder`."""
    # The other names that transformers skips are old buffers, or a tower that its class lacks.
    skipped = [
        p for p in module._keys_to_ignore_on_load_unexpected or () if re.search("mtp|layers", p)
    ]
    original = _files(origin) if skipped else {}
    saved = _files(str(folder)) if original else {}
    names = [n for n in original.keys() - saved.keys() if any(re.search(p, n) for p in skipped)]
    if not names or saved.keys() - original.keys():  # it is saved as another class
        return
    tensors = {name: _tensor(origin, original[name], name) for name in names}
    if any(tensor.is_floating_point() and tensor.itemsize == 1 for tensor in tensors.values()):
        return  # they are in FP8, and the export's config does not say so
    # Numbered afresh, as a reader would take a lone model.safetensors and not look at the index.
    old = sorted({*saved.values()})
    *new, last = (f"model-{n + 1:05}-of-{len(old) + 1:05}.safetensors" for n in range(len(old) + 1))
    renamed = {a: (folder / a).rename(folder / b).name for a, b in zip(old, new, strict=True)}
    save_file(tensors, folder / last, {"format": "pt"})
    files = {name: renamed[file] for name, file in saved.items()} | dict.fromkeys(
        sorted(names), last
    )
    size = sum((folder / file).stat().st_size for file in {*files.values()})
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2), "utf-8")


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
