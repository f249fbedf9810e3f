"""`rounding.json`, by which a folder that a run wrote opens as the model that the run validated."""

import tomllib
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from etude.engine.device.hardware import first_auto
from etude.engine.device.rounding import cast, cast_weights, nearest, round_weights
from etude.engine.load.four_bit import round_to_four_bits
from etude.engine.load.location import SOURCES, run_of
from etude.engine.parallel.state import load_state
from etude.errors import explained
from etude.system.records import DAMAGED, read_record, write_record

FILE = "rounding.json"
_FORMAT = 1
_CASTS = {"keyed": cast, "nearest": nearest}

ToBf16 = Literal["keyed", "nearest"] | None


@dataclass(frozen=True)
class Rounding:
    """What lies between a folder's weights and those that its run computed with."""

    weights: ToBf16 = None  # with any adapter merged in
    base: ToBf16 = None  # of an adapter
    four_bit: bool = False  # the base's linear layers

    @classmethod
    def of(cls, name: str | Path) -> "Rounding":
        if not (file := Path(name) / FILE).is_file():
            return _unrecorded(Path(name))
        with explained(f"{file} is damaged. Restore it, or delete it.", DAMAGED):
            record = read_record(file, _FORMAT)
            return cls(record["weights"], record["base"], record["four_bit"])

    def write(self, folder: Path) -> None:
        write_record(folder / FILE, _FORMAT, **asdict(self))

    @property
    def overshoots(self) -> bool:
        """Whether they trained under the biased cast, which hid small changes until they were too
        large. Unrounded, they are another and often a far worse model."""
        return self.weights == "nearest"

    def round_base(self, module: Any) -> None:
        if self.four_bit:
            round_to_four_bits(module, torch.bfloat16 if self.base else torch.float32)
        if self.base:
            round_weights(module, _CASTS[self.base])
        cast_weights(module, torch.float32)

    def round_weights(self, module: Any) -> None:
        if self.weights:
            round_weights(module, _CASTS[self.weights])


def _unrecorded(folder: Path) -> Rounding:
    """A run that wrote no record rounded to the nearest, if it was in bf16."""
    run, config = run_of(folder), dict[str, Any]()
    if run:
        with suppress(OSError, *DAMAGED):
            config = tomllib.loads((run / "config.toml").read_text("utf-8"))
        with suppress(OSError, *DAMAGED):  # what `auto` chose
            config["precision"] = read_record(run / "inputs.json", 1)["precision"]
    if config.get("precision") == "auto":
        config["precision"] = first_auto(config.get("device", "auto"))
    how: ToBf16 = "nearest" if config.get("precision") == "bf16" else None
    lora = config.get("lora", {})
    if run and folder.resolve().parent.name == SOURCES:  # as the run that keeps it loaded it
        return Rounding(weights=None if lora.get("four_bit") else how)
    if (folder / "adapter_config.json").is_file():
        return Rounding(base=how, four_bit=bool(lora.get("four_bit")))
    with suppress(OSError, *DAMAGED):  # a checkpoint may have left its run
        how = "nearest" if load_state(folder, "rounded").get("rounded") else how
    return Rounding(weights=None if lora.get("rank") else how)
