"""Write a model as a folder that plain transformers and vLLM load."""

from pathlib import Path
from typing import Any

from torch import Tensor

from etude.engine.load.classifier import as_classifier
from etude.engine.load.drafting import copy_drafting_layers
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
    copy_drafting_layers(module, origin, folder)
    source.save_processing(folder)
    if head is not None:
        as_classifier(folder, head, source.tokenizer.pad_token_id)
