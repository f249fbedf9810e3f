"""Write a model's weights a layer at a time, under the names and in the layout of a checkpoint."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from etude.engine.deferred import values

Weights = Iterator[tuple[str, Tensor]]

_FILE_BYTES = 2 << 30  # of weights held in host memory at once


def as_published(module: Any, weights: Weights) -> Weights:
    """A checkpoint may split a module's tensor, such as its experts, or join several of a layer."""
    for _, layer in groupby(weights, lambda named: re.findall(r"^.*?\.\d+\.", named[0])):
        yield from revert_weight_conversion(module, {n: values(w) for n, w in layer}).items()


def published_weights(module: Any) -> Weights:
    """What `save_pretrained` would write."""
    state, tied = module.state_dict(keep_vars=True), module.all_tied_weights_keys
    left_out = {name for name in tied if state[name] is state[tied[name]]}
    left_out.update(module._keys_to_ignore_on_save or ())
    return as_published(module, (named for named in state.items() if named[0] not in left_out))


def write_weights(folder: Path, weights: Weights) -> None:
    """As one model.safetensors if they are few, and otherwise as numbered files with an index."""
    parts: list[list[str]] = []
    held: dict[str, Tensor] = {}
    size = total = 0

    def flush() -> None:
        save_file(held, folder / f"part-{len(parts)}", {"format": "pt"})
        parts.append([*held])
        held.clear()

    for name, tensor in weights:
        if held and size + tensor.nbytes > _FILE_BYTES:
            flush()
            size = 0
        held[name] = tensor.to("cpu", copy=True).contiguous()
        size, total = size + tensor.nbytes, total + tensor.nbytes
    flush()
    if len(parts) == 1:
        (folder / "part-0").rename(folder / SAFE_WEIGHTS_NAME)
        return
    files: dict[str, str] = {}
    for number, names in enumerate(parts):
        file = f"model-{number + 1:05}-of-{len(parts):05}.safetensors"
        (folder / f"part-{number}").rename(folder / file)
        files |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2), "utf-8")


def save_model(folder: Path, module: Any, weights: Weights | None = None) -> None:
    """`save_pretrained`, for weights that may be deferred."""
    module.save_pretrained(folder, state_dict={})
    write_weights(folder, weights or published_weights(module))
