"""Files of tensors that are written later, from copies in host memory, while training goes on."""

import os
import sys
from collections import deque
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file
from torch import Tensor

from etude.engine.device.hardware import Hardware
from etude.engine.overrides import Change, applied, override
from etude.errors import TrainingError


def spare_memory() -> int:
    """Half of this rank's share of the host memory that is free, and was so at its peak."""
    host = Hardware(torch.device("cpu"), torch.float32)
    free: int = psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(min(free, host.total_memory() - host.peak_memory()), 0) // 2


class Snapshot:
    def __init__(self, room: int = 0) -> None:
        """It keeps at most `room` bytes. A file that does not fit is written at once."""
        self._room = room
        self.abandoned = False
        self._files = deque[tuple[dict[str, Tensor], Path, dict[str, str] | None]]()

    def save_file(
        self, tensors: dict[str, Tensor], path: str | Path, metadata: dict[str, str] | None = None
    ) -> None:
        later = (size := sum(tensor.nbytes for tensor in tensors.values())) <= self._room
        storages = {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}
        copy = later or len(storages) < len(tensors)  # safetensors refuses shared memory
        tensors = {name: x.to("cpu", copy=copy).contiguous() for name, x in tensors.items()}
        if later:
            self._room -= size
            self._files.append((tensors, Path(path), metadata))
        else:
            _write(tensors, Path(path), metadata)

    def of_save_pretrained(self) -> Change:
        """Take over the files of transformers and peft, once they have named the weights."""
        modules = map(sys.modules.get, ("transformers.modeling_utils", "peft.peft_model"))
        return applied(override(x, "safe_save_file", self.save_file) for x in modules if x)

    def write(self) -> None:
        """On any thread. Each file's memory is freed once it is written."""
        while self._files:
            if self.abandoned:
                raise TrainingError("it was interrupted")
            _write(*self._files.popleft())


def _write(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None) -> None:
    save_file(tensors, path, metadata)
    with path.open("r+b") as file:  # rank 0 cannot sync what another machine has yet to send
        os.fsync(file.fileno())
