"""Save a language model and a linear head as one of transformers' sequence classifiers."""

import copy
import json
import logging
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification as Classifier

from etude.engine.deferred import values
from etude.engine.device.rounding import cast
from etude.engine.load.reading import deferring
from etude.engine.load.source import Source, applied
from etude.engine.load.writing import save_model
from etude.engine.overrides import override
from etude.engine.parallel.state import load_state
from etude.errors import InputError


def check_classifies(source: Source) -> None:
    head = None
    if type(source.config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        with torch.device("meta"):
            head = getattr(Classifier.from_config(copy.deepcopy(source.config)), "score", None)
    if not isinstance(head, nn.Linear) or head.bias is not None:
        raise InputError(
            f"{source.key}: transformers has no {source.config.model_type} classifier with one "
            "linear head, so the reward model could not be loaded. Name another model."
        )


def stored_head(source: Source) -> Tensor | None:
    """[labels, width], if the source is a classifier, or a checkpoint or an adapter of one."""
    if not isinstance(source.model, str):
        return None
    for folder, adapter in zip_longest(source.locations, source.adapters):
        if (Path(folder) / "state.json").is_file():
            kept: Tensor | None = load_state(Path(folder), "classifier").get("classifier")
            return kept
        if adapter and (whole := adapter.whole_tensors().get("score.weight")) is not None:
            return torch.as_tensor(whole).float().clone()
    if not source.classifies:
        return None
    with deferring():
        module = Classifier.from_pretrained(source.origin, dtype="auto")
    module.score.float()
    if source.adapter:  # which may add to the head
        module = applied(source.key, source.adapter, module)
    head: Tensor = module.score.weight
    return values(head).clone()


def as_classifier(folder: Path, head: Tensor, pad_id: int | None) -> None:
    """Rewrite a saved language model, and its adapter if it has one."""
    # transformers would warn of the missing head.
    with override(logging.getLogger("transformers.modeling_utils"), "disabled", True), deferring():
        module, report = Classifier.from_pretrained(
            folder, num_labels=1, dtype="auto", output_loading_info=True
        )
    if missing := sorted({*report["missing_keys"]} - {"score.weight"}):
        raise InputError(f"The classifier of {folder} would lack {missing[0]}.")
    module.score.weight.data = cast(head.cpu(), module.dtype)
    module.config.get_text_config().pad_token_id = pad_id
    save_model(new := folder / "classifier", module)
    for file in [*folder.glob("model*.safetensors*"), folder / "generation_config.json"]:
        file.unlink(missing_ok=True)
    for file in [*new.iterdir()]:
        file.replace(folder / file.name)
    new.rmdir()
    if (file := folder / "adapter" / "adapter_config.json").exists():
        config: dict[str, Any] = json.loads(file.read_bytes())
        config |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
        file.write_text(json.dumps(config, indent=2), encoding="utf-8")
        weights = load_file(file := file.with_name("adapter_model.safetensors"))
        file.unlink()  # not overwritten, as `weights` is mapped from it
        save_file(weights | {"base_model.model.score.weight": head.cpu().clone()}, file)
