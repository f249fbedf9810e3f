"""The files that a model is published with, in a folder or on the hub."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import GenerationConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_PROCESSOR = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def find_file(location: str, name: str) -> Path | None:
    """A file in a folder or on the hub, if it is there."""
    with suppress(OSError):
        if location and (file := cached_file(location, name)):
            return Path(file)
    return None


def weight_files(location: str) -> dict[str, str]:
    """The name of the file that holds each tensor."""
    if single := find_file(location, SAFE_WEIGHTS_NAME):
        return dict.fromkeys(safe_open(single, "pt").keys(), SAFE_WEIGHTS_NAME)
    index = find_file(location, SAFE_WEIGHTS_INDEX_NAME)
    return dict(json.loads(index.read_bytes())["weight_map"]) if index else {}


def stored_dtypes(location: str) -> set[str]:
    """Those of a model's tensors, by safetensors' names. A hub's model must have been loaded."""
    config = find_file(location, "config.json")
    files = (safe_open(f, "pt") for f in (config.parent.glob("*.safetensors") if config else ()))
    with suppress(OSError, SafetensorError):  # a stray file, which loading did not read
        return {file.get_slice(name).get_dtype() for file in files for name in file.offset_keys()}
    return set()


def first_with(names: Iterable[str], locations: list[str]) -> str:
    """The first adapter that has any of those files, or else the whole model under them."""
    *adapters, whole = locations
    return next((each for each in adapters if any(find_file(each, x) for x in names)), whole)


def generation_config(locations: Iterable[str]) -> GenerationConfig | None:
    """From the first location that has one. Many models have none."""
    for location in locations:
        with suppress(OSError):
            return GenerationConfig.from_pretrained(location)
    return None


def processor_files(locations: list[str]) -> dict[str, bytes]:
    """They are copied, as loading them may need torchvision."""
    place = first_with(_PROCESSOR, locations)
    return {name: file.read_bytes() for name in _PROCESSOR if (file := find_file(place, name))}


def processor_template(locations: list[str]) -> str | None:
    """Some models keep the chat template that shows images in a file that no tokenizer reads."""
    for file in filter(None, (find_file(each, "chat_template.json") for each in locations)):
        with suppress(ValueError, KeyError):
            return str(json.loads(file.read_bytes())["chat_template"])
    return None


def quantization(config: Any) -> str:
    """How a model's weights are quantised, if they are."""
    given = getattr(config, "quantization_config", None) or {}
    method = (given if isinstance(given, dict) else vars(given)).get("quant_method", "")
    return str(getattr(method, "value", method) or "bitsandbytes" * bool(given))
