"""Give vLLM 0.32 the `sparse_disk` backend of later versions. This file runs in vLLM's workers."""

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload.inplace import reload_weights


class Extension:
    """It adds nothing to a worker. Naming it makes each one import this file."""


class SparseDisk:
    """Patches a host copy of the checkpoint and loads that, as kernels may have repacked theirs."""

    supports_draft_weight_update = False

    def __init__(self, _: Any, vllm_config: Any, _device: Any, model: Any) -> None:
        self._config, self._model = vllm_config, model

    def parse_init_info(self, info: dict[str, Any]) -> Path:
        return Path(info["patch_dir"])

    def init_transfer_engine(self, folder: Path) -> None:
        loader = get_model_loader(self._config.load_config)
        weights = loader.get_all_weights(self._config.model_config, self._model)
        self._weights = {name: weight.clone() for name, weight in weights}
        self._folder, self._version = folder, 0

    def update_weights(self, info: dict[str, int]) -> None:
        for version in range(self._version + 1, info["version"] + 1):
            with safe_open(self._folder / f"patch-{version:012}.safetensors", "pt") as file:
                starts: dict[int, int] = {}
                for entry in json.loads(file.metadata()["patches"]):
                    start = starts.get(group := entry["group"], 0)
                    end = starts[group] = start + entry["count"]
                    places = file.get_slice(f"{group}.indices")[start:end]
                    values = file.get_slice(f"{group}.values")[start:end]
                    self._weights[entry["name"]].view(-1)[places] = values
            self._version = version
        reload_weights(self._config, self._model, iter(self._weights.items()), None, True)

    def shutdown(self) -> None:
        """Nothing is held open, before or after an update."""

    start_weight_update = finish_weight_update = reset_weight_update_target = shutdown


if "sparse_disk" not in WeightTransferEngineFactory._registry:
    WeightTransferEngineFactory.register_engine("sparse_disk", SparseDisk)
