"""Nested state as one safetensors file and one JSON file, so that loading never unpickles."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from etude.errors import InputError, first_line

FORMAT = 1


def save_state(state: Any, folder: Path) -> None:
    tensors: dict[str, Tensor] = {}
    storages: set[int] = set()

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensor = value.detach().contiguous()
            shared = tensor.untyped_storage().data_ptr() in storages  # safetensors refuses these
            storages.add(tensor.untyped_storage().data_ptr())
            tensors[name := str(len(tensors))] = tensor.clone() if shared else tensor
            return {"tensor": name}
        if isinstance(value, dict):  # as pairs, because JSON would turn integer keys into text
            return {"items": [[key, encode(item)] for key, item in value.items()]}
        return [encode(item) for item in value] if isinstance(value, list | tuple) else value

    text = json.dumps({"format": FORMAT, "state": encode(state)})
    (folder / "state.json").write_text(text, encoding="utf-8")
    save_file(tensors, folder / "state.safetensors")


def load_state(folder: Path, *, tensors: bool = True) -> Any:
    """With `tensors=False`, each tensor is None."""

    def decode(value: Any) -> Any:
        if isinstance(value, dict) and "tensor" in value:
            return loaded[value["tensor"]].clone() if tensors else None
        if isinstance(value, dict):
            return {key: decode(item) for key, item in value["items"]}
        return [decode(item) for item in value] if isinstance(value, list) else value

    try:
        stored = json.loads((folder / "state.json").read_bytes())
        version = stored["format"]
        loaded = load_file(folder / "state.safetensors") if tensors else {}
    except Exception as error:  # safetensors has its own exception
        raise InputError(
            f"The checkpoint {folder} is damaged. Remove it to resume from the one before.\n"
            f"({first_line(error)})"
        ) from error
    if version != FORMAT:
        raise InputError(
            f"{folder} has format {version}, but this etude reads {FORMAT}. Upgrade it."
        )
    return decode(stored["state"])
