"""A model in the form that it was published in: its class, and the files beside its weights."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.utils.hub import cached_file

from etude.engine.load.adapters import Adapter

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_PROCESSOR = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def is_multimodal(model: Any, config: Any, adapter: Adapter | None, *, text_only: bool) -> bool:
    """Whether it loads as an image-text model, where its text side alone may be another class."""
    kind = type(config)
    if kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or config.get_text_config() is config:
        return False
    whole: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind]
    if isinstance(model, PreTrainedModel):
        return isinstance(model, whole)
    text: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, whole)
    if text is whole:
        return True
    if text_only or text.__name__ in (config.architectures or ()):
        return False
    # An adapter may have been trained on either.
    return not adapter or any("language_model" in name for name in adapter.whole_tensors())


def find_file(location: str, name: str) -> Path | None:
    """A file in a folder or on the hub, if it is there."""
    with suppress(OSError):
        if location and (file := cached_file(location, name)):
            return Path(file)
    return None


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
