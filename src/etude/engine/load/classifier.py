"""transformers' sequence classifiers: whether a model can be saved as one, and a stored head."""

import copy
from itertools import zip_longest
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification as Classifier

from etude.engine.deferred import values
from etude.engine.load.reading import deferring
from etude.engine.load.source import Source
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
        module = source.adapter.apply(source.key, module)
    head: Tensor = module.score.weight
    return values(head).clone()
