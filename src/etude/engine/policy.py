"""Load the model that trains and the ones that do not, and save what was trained."""

import copy
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from etude.engine.hardware import Hardware
from etude.engine.model import Model
from etude.engine.selfcheck import choose_path
from etude.engine.source import Source
from etude.errors import InputError, first_line
from etude.settings import LoraSettings


def load_frozen(source: Source, hardware: Hardware, vocabulary: int, token_budget: int) -> Model:
    module = source.load(hardware.dtype, hardware.device).requires_grad_(False)
    model = Model(module, hardware, vocabulary, token_budget)
    narrowed = _store_compactly(module) if hardware.dtype == torch.float32 else []
    try:
        choose_path(model, source, trains=False)
    except InputError:  # some layers, such as Mamba's, read a linear layer's weight directly
        for layer in narrowed:
            layer.float()
        choose_path(model, source, trains=False)
    return model


def _store_compactly(module: Any) -> list[nn.Linear]:
    """Most weights are published in bf16. Widened only while in use, they take half the memory
    and give the same bits. The head, which runs far more often, stays as it is."""
    head, narrowed = module.get_output_embeddings(), []
    for layer in module.modules():
        if type(layer) is nn.Linear and layer is not head:
            narrow = layer.weight.bfloat16()
            if torch.equal(narrow.float(), layer.weight):
                layer.weight.data = narrow
                layer.forward = partial(_widened, layer)  # type: ignore[method-assign]
                narrowed.append(layer)
    return narrowed


def _widened(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    return nn.functional.linear(inputs, layer.weight.float(), layer.bias)


def layers_of(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]


def add_adapter(module: Any, lora: LoraSettings, seed: int) -> Any:
    """Freeze `module`, put LoRA layers into it, and return peft's wrapper around it."""
    import peft

    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        target_modules=lora.targets,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in module.modules()),
        task_type="CAUSAL_LM",
    )
    names = [name for name, _ in module.named_modules()]
    ends = (module.get_input_embeddings(), module.get_output_embeddings())
    for target in [] if isinstance(lora.targets, str) else lora.targets:
        # peft passes over a target that matches nothing, so long as another one matches.
        matches = [name for name in names if f".{name}".endswith(f".{target}")]
        if not matches:
            linear = [n for n, m in module.named_modules() if type(m) in _LINEAR and m not in ends]
            known = {name.rpartition(".")[2] for name in linear}
            raise InputError(
                f"lora.targets: no layer is named '{target}'. There are {sorted(known)}."
            )
        if any(module.get_submodule(name) in ends for name in matches):
            raise InputError(f"lora.targets: '{target}' cannot take an adapter. Use lora.rank=0.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            return peft.get_peft_model(module, config)
        except ValueError as error:
            raise InputError(f"lora.targets do not suit this model. {first_line(error)}") from error


_LINEAR = (nn.Linear, Conv1D)


class Policy(Model):
    """Trained weights are fp32, since bf16 would round small updates away. A LoRA base is not."""

    def __init__(
        self,
        source: Source,
        hardware: Hardware,
        token_budget: int,
        lora: LoraSettings,
        seed: int = 0,
        checkpointing: bool = False,
    ) -> None:
        module = source.load(hardware.dtype if lora.rank else torch.float32, hardware.device)
        module.requires_grad_()
        module.generation_config = _saveable(module.generation_config)
        self._source = source
        self._adapter = add_adapter(module, lora, seed) if lora.rank else None
        super().__init__(module, hardware, source.vocabulary, token_budget)
        # Not transformers' switch, which works only in training mode, with dropout on.
        for layer in layers_of(module) if checkpointing else []:
            layer.forward = partial(_checkpointed, layer)
        choose_path(self, source, trains=True)

    def reference(self) -> Model:
        """The policy as it was at the start of the run."""
        if self._adapter is None:
            return load_frozen(self._source, self.hardware, self.head.vocabulary, self.token_budget)
        view = copy.copy(self)
        view.mode = self._adapter.disable_adapter
        return view

    def save(self, folder: Path, stop_ids: Collection[int]) -> None:
        """What was trained: a transformers model folder, or a peft adapter folder."""
        if self._adapter is None:
            self.module.save_pretrained(folder)
        else:
            base = self._source.model if isinstance(self._source.model, str) else None
            if base and Path(base).exists():
                base = str(Path(base).resolve())
            self._adapter.save_pretrained(folder, save_embedding_layers=False)
            config = copy.copy(self._adapter.peft_config["default"])
            config.base_model_name_or_path = base
            config.save_pretrained(folder)
        self._save_text_side(folder, stop_ids)

    def export(self, folder: Path, stop_ids: Collection[int]) -> None:
        """A folder for plain transformers. An adapter is merged into a copy, and kept beside it."""
        if self._adapter is None:
            self.save(folder, stop_ids)
            return
        self.save(folder / "adapter", stop_ids)
        # In fp32, where a small change survives; on the CPU, where there is room for the copy.
        merged = copy.deepcopy(self._adapter.cpu()).float().merge_and_unload()
        self._adapter.to(self.hardware.device)
        merged.save_pretrained(folder)
        self._save_text_side(folder, stop_ids)

    def _save_text_side(self, folder: Path, stop_ids: Collection[int]) -> None:
        self._source.tokenizer.save_pretrained(folder)
        generation = copy.deepcopy(self.module.generation_config)
        generation.eos_token_id = sorted(stop_ids)
        generation._from_model_config = False
        generation.save_pretrained(folder)

    def restore(self, folder: Path) -> None:
        """Load what `save` wrote."""
        if self._adapter is None:
            saved = Source.find("checkpoint", str(folder), self._source.tokenizer)
            self.module.load_state_dict(saved.load(torch.float32, torch.device("cpu")).state_dict())
        else:
            import peft

            weights = load_file(folder / "adapter_model.safetensors")
            peft.set_peft_model_state_dict(self._adapter, weights)


def _saveable(generation: Any) -> Any:
    """transformers loads some generation configs that it refuses to save, such as one with a
    temperature and no `do_sample`. That must not end a run at its first checkpoint."""
    try:
        generation.validate(strict=True)
    except ValueError:
        ids = ("bos_token_id", "eos_token_id")
        return GenerationConfig(**{name: getattr(generation, name) for name in ids})
    return generation


def _checkpointed(layer: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    forward = partial(type(layer).forward, layer, **keywords)
    if not torch.is_grad_enabled():
        return forward(*arguments)
    return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False)
