"""Read a model's weights one at a time, each through transformers' own conversion."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel, logging
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

from etude.engine.deferred import Deferred, values
from etude.engine.overrides import Change, override

_load = PreTrainedModel._load_pretrained_model


def deferring(wanted: bool = True) -> Change:
    """Inside this, `from_pretrained` reads no weights, and gives deferred ones."""
    defer = override(PreTrainedModel, "_load_pretrained_model", staticmethod(_defer))
    return defer if wanted else nullcontext()


def copy_of(module: Any) -> Any:
    """A model object's copy on the CPU. Inside `deferring`, its weights are copied as needed."""
    if PreTrainedModel._load_pretrained_model is _load:
        return copy.deepcopy(module).cpu()
    plain = (p for p in module.parameters() if type(p) is nn.Parameter)
    copies = {id(p): Deferred.like(p, partial(p.detach().to, "cpu", copy=True)) for p in plain}
    return copy.deepcopy(module, copies)


@contextmanager
def no_progress_bars_for_weights() -> Iterator[None]:
    """transformers would draw one at each load and save. Downloads keep theirs."""

    def hidden(factory: Any, arguments: Any, keywords: Any) -> Any:
        return factory(*arguments, **{**keywords, "disable": True})

    usual = logging.set_tqdm_hook(hidden)
    try:
        yield
    finally:
        logging.set_tqdm_hook(usual)


def _defer(model: Any, given: Any, files: list[str] | None, options: Any) -> Any:
    stored = _Stored(copy.deepcopy(model), given or {}, files or [], options)
    report = _load(model, stored.shapes, None, stored.on_meta)  # of all that lacks or does not fit
    for keys in stored.groups():
        for name, shape in stored.converted(keys, shapes_only=True).items():
            read = partial(stored.read, keys, name)
            weight: Any = Deferred.like(shape, read) if isinstance(shape, nn.Parameter) else read()
            weight._is_hf_initialized = True
            _put(model, name, weight)
    return report


class _Stored:
    """A checkpoint's tensors. They are converted in a skeleton, which nothing else changes."""

    def __init__(self, skeleton: Any, given: Any, files: list[str], options: Any) -> None:
        self._skeleton, self._options = skeleton, options
        self.on_meta = replace(options, device_map={"": "meta"})
        self._blanks = blanks = skeleton.state_dict(keep_vars=True)
        skeleton.state_dict = lambda: blanks  # which each conversion would otherwise walk
        self._places, self.shapes = dict(given), _shapes(given)  # a place is a tensor, or its file
        for file in files:
            tensors = load_state_dict(file)
            self._places |= dict.fromkeys(tensors, file) if file.endswith("tensors") else tensors
            self.shapes |= _shapes(tensors)

    def groups(self) -> Iterable[list[str]]:
        """The keys that are converted together, such as those of a layer's experts."""
        rules, prefix = self._options.weight_mapping or (), self._skeleton.base_model_prefix
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        groups: dict[str, list[str]] = {}
        for key in self.shapes:
            name, _ = rename_source_key(key, renamings, converters, prefix, self._blanks)
            groups.setdefault(name if name in self._blanks else key, []).append(key)
        return groups.values()

    def converted(self, keys: list[str], *, shapes_only: bool = False) -> dict[str, Tensor]:
        # Files are opened afresh, as their pages stay in memory for as long as they are mapped.
        opened = cache(partial(safe_open, framework="pt"))

        def stored(key: str) -> Any:
            if isinstance(place := self._places[key], str):
                return opened(place).get_tensor(key)
            return values(place).clone()

        tensors = {key: self.shapes[key] if shapes_only else stored(key) for key in keys}
        options = self.on_meta if shapes_only else self._options
        with no_progress_bars_for_weights():
            report, _ = _load(self._skeleton, tensors, None, options)
        if report.conversion_errors and not shapes_only:
            raise RuntimeError(*report.conversion_errors.values())
        names = self._blanks.keys() - report.missing_keys
        return {name: _put(self._skeleton, name, self._blanks[name]) for name in names}

    def read(self, keys: list[str], name: str) -> Tensor:
        return self.converted(keys)[name].detach()


def _shapes(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: torch.empty(x.shape, dtype=x.dtype, device="meta") for key, x in tensors.items()}


def _put(module: Any, name: str, tensor: Tensor) -> Any:
    """Returns the tensor that had that name."""
    path, _, leaf = name.rpartition(".")
    old = getattr(owner := module.get_submodule(path), leaf)
    setattr(owner, leaf, tensor)
    return old
