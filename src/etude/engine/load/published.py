"""A model in the form that it was published in: its class, and its processor's files."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    PreTrainedModel,
)
from transformers.utils.hub import cached_file

from etude.engine.load.adapters import Adapter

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


def processor_files(places: list[str]) -> dict[str, bytes]:
    """From the first place that has any. They are copied, as loading them may need torchvision."""
    found: dict[str, bytes] = {}
    for place in filter(None, places):
        for name in _PROCESSOR:
            with suppress(OSError):
                found[name] = Path(cached_file(place, name) or "").read_bytes()
        if found:
            break
    return found


def processor_template(places: list[str]) -> str | None:
    """Some models keep the chat template that shows images in a file that no tokenizer reads."""
    for place in filter(None, places):
        with suppress(OSError, ValueError, KeyError):
            file = Path(cached_file(place, "chat_template.json") or "")
            return str(json.loads(file.read_bytes())["chat_template"])
    return None
