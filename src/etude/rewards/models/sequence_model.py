"""A transformers sequence classifier, run in batches that give what one unpadded forward gives."""

import copy
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification

from etude.engine.device.hardware import Hardware
from etude.engine.load.adapters import Adapter, has_adapter, merged
from etude.engine.load.location import model_location
from etude.engine.load.source import applied, find_tokenizer, no_embedding, with_tokenizer
from etude.errors import InputError, first_line

log = logging.getLogger(__name__)

_KEY = "rewards.model.model"
_FIX = "Name a trained sequence classifier or reward model."
_HEADS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")
_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.1}  # of a logit, when padding is added
_UNLIMITED = 10**9  # a tokenizer with no limit states a far larger one


@dataclass(frozen=True)
class Encoded:
    ids: tuple[int, ...]
    segments: tuple[int, ...] = ()  # token type ids, for the models that take them


class SequenceModel:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        """Reads the config and the tokenizer, but no weights."""
        model = model_location(_KEY, model)
        self._given = model = merged(copy.deepcopy(model)) if has_adapter(model) else model
        self._adapter = adapter = Adapter.find(model) if isinstance(model, str) else None
        if adapter:
            self.name, self.config, kinds = model, _adapted_config(adapter), []
        elif isinstance(model, str):
            self.name, self.config = model, _read_config(model)
            kinds = self.config.architectures
        elif isinstance(model, transformers.PreTrainedModel):
            self.name, self.config = type(model).__name__, model.config
            kinds = [self.name]
        else:
            raise InputError(
                f"{_KEY} must be a name, a folder or a transformers sequence classifier, not "
                f"{type(model).__name__}."
            )
        # transformers would put a random head on any model.
        if kinds and not any("SequenceClassification" in kind for kind in kinds):
            raise InputError(f"{_KEY} is a {kinds[0]}, with no classification head. {_FIX}")
        if type(self.config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise InputError(f"{_KEY}: transformers has no {self.config.model_type} classifier.")
        if tokenizer is None:
            named = isinstance(model, str)
            tokenizer = with_tokenizer(model, adapter) if named else model.name_or_path
        try:
            self.tokenizer = find_tokenizer(_KEY, model_location(_KEY, tokenizer))
        except InputError as error:
            raise InputError(
                f"{_KEY}: found no tokenizer for {self.name}. Set rewards.model.tokenizer to one, "
                "or to its name."
            ) from error

    @cached_property
    def skeleton(self) -> Any:
        with torch.device("meta"):
            return AutoModelForSequenceClassification.from_config(copy.deepcopy(self.config))

    def check(self, text: Encoded) -> None:
        rows = len(self.skeleton.get_input_embeddings().weight)
        if (token := max(text.ids)) >= rows:
            raise no_embedding("the text", self.tokenizer, token, _KEY, rows)

    @cached_property
    def context(self) -> int | None:
        limits = [
            getattr(self.config.get_text_config(), "max_position_embeddings", None) or 0,
            self.tokenizer.model_max_length,
        ]
        for name, layer in self.skeleton.named_modules():
            # RoBERTa and its kin number positions from beyond the pad id.
            table = name.endswith("position_embeddings") and isinstance(layer, nn.Embedding)
            if table and layer.padding_idx is not None:
                limits.append(layer.num_embeddings - layer.padding_idx - 1)
        return min((int(limit) for limit in limits if 0 < limit < _UNLIMITED), default=None)

    def load(self, hardware: Hardware, token_budget: int, example: Encoded) -> None:
        """`example` is used to find out whether padding changes this model's output."""
        if isinstance(self._given, str) and not self._adapter:
            module = _load(self._given, hardware.dtype)
        else:
            module = self._merged(self._adapter) if self._adapter else copy.deepcopy(self._given)
            for parameter in module.parameters():  # not the buffers, which hold rotary frequencies
                parameter.data = parameter.data.to(hardware.dtype)
        if getattr(self.config.get_text_config(), "attn_logit_softcapping", None):
            module.set_attn_implementation("eager")
        module.config.get_text_config().use_cache = False
        self._module = module.eval().requires_grad_(False).to(hardware.device)
        self._hardware, self._budget = hardware, token_budget
        if not self._can_pad(example):
            log.warning("Padding changes what %s gives, so it reads one text at a time.", self.name)
            self._budget = 0

    def _merged(self, adapter: Adapter) -> Any:
        own, labels = adapter.whole_tensors(), self.config.num_labels
        base = _load(adapter.chain[-1].base, torch.float32, own, num_labels=labels)
        return applied(_KEY, adapter, base)

    def _can_pad(self, short: Encoded) -> bool:
        try:
            alone = self._forward([short])[0]
        except Exception as error:
            raise InputError(f"{_KEY}: cannot run {self.name}. ({first_line(error)})") from error
        long = Encoded((short.ids[:-1] * 2 + short.ids[-1:])[-(self.context or 0) :])
        tolerance = _TOLERANCE[self._hardware.dtype]
        with suppress(Exception):
            return torch.allclose(self._forward([long, short])[1], alone, tolerance / 4, tolerance)
        return False

    def logits(self, texts: Sequence[Encoded]) -> Tensor:
        """[texts, labels], in fp32. Texts of like length are run together."""
        for text in texts:
            self.check(text)
        order = sorted(range(len(texts)), key=lambda n: -len(texts[n].ids))
        result = torch.empty(len(texts), self.config.num_labels)
        while order:
            count = max(1, self._budget // len(texts[order[0]].ids))
            batch, order = order[:count], order[count:]
            result[batch] = self._forward([texts[n] for n in batch])
        return result

    @torch.no_grad()
    def _forward(self, texts: Sequence[Encoded]) -> Tensor:
        config = self._module.config.get_text_config()
        pad = own = getattr(config, "pad_token_id", None)
        # A decoder reads its last token that is not the pad id. Where it has none, it reads the
        # very last, so the stand-in must be no token of these texts, as the end token might be.
        if own is None and len(texts) > 1:
            used = {token for text in texts for token in text.ids}
            pad = min(set(range(len(used) + 1)) - used)
        width = max(len(text.ids) for text in texts)

        def padded(rows: Sequence[tuple[int, ...]], value: int | None) -> Tensor:
            filled = [row + (value,) * (width - len(row)) for row in rows]
            return torch.tensor(filled, device=self._hardware.device)

        inputs = {
            "input_ids": padded([text.ids for text in texts], pad),
            "attention_mask": padded([(1,) * len(text.ids) for text in texts], 0),
        }
        if any(any(text.segments) for text in texts):
            inputs["token_type_ids"] = padded([text.segments for text in texts], 0)
        config.pad_token_id = pad
        try:
            with self._hardware.autocast():
                logits: Tensor = self._module(**inputs).logits
        finally:
            config.pad_token_id = own
        return logits.float().cpu()


def _read_config(name: str) -> Any:
    try:
        return AutoConfig.from_pretrained(name)
    except Exception as error:  # the hub and each file format have their own exceptions
        raise InputError(
            f"{_KEY}: found no model at '{name}', here or on huggingface.co. {_FIX}\n"
            f"({first_line(error)})"
        ) from error


def _adapted_config(adapter: Adapter) -> Any:
    config, saved = _read_config(adapter.chain[-1].base), adapter.whole_tensors()
    heads = [saved[name] for name in _HEADS if name in saved]
    if heads:
        config.num_labels = len(heads[0])
    elif not any("SequenceClassification" in kind for kind in config.architectures or ()):
        raise InputError(f"{_KEY}: the adapter {adapter.name} has no classification head. {_FIX}")
    with torch.device("meta"):
        skeleton = AutoModelForSequenceClassification.from_config(config)
    return applied(_KEY, adapter, skeleton, check=True).config


def _load(name: str, dtype: torch.dtype, later: Iterable[str] = (), **options: Any) -> Any:
    """An adapter brings the tensors named in `later`."""
    try:
        loaded: Any = AutoModelForSequenceClassification.from_pretrained(
            name, dtype=dtype, output_loading_info=True, **options
        )
    except Exception as error:
        raise InputError(f"{_KEY}: cannot load '{name}'. ({first_line(error)})") from error
    module, report = loaded
    if missing := sorted({*report["missing_keys"]} - {*later}):
        raise InputError(f"{_KEY}: '{name}' lacks {missing[0]}, which would be random. {_FIX}")
    return module
