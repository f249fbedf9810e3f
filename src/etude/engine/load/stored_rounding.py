"""`rounding.json`, by which a folder that a run wrote opens as the model that the run validated.

It imports torch only to round, since commands that may load no model still need a `ModelFinder`.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from etude.errors import explained
from etude.system.records import DAMAGED, read_record, write_record

FILE = "rounding.json"
_FORMAT = 2

CastName = Literal["keyed", "nearest", "keyed_fp16"] | None  # the first two are to bf16
KEYED: dict[str, CastName] = {"fp32": None, "bf16": "keyed", "fp16": "keyed_fp16"}


@dataclass(frozen=True)
class Rounding:
    """How to round a folder's weights, to get those that its run computed with."""

    weights: CastName = None  # the cast of the weights, after any adapter is merged in
    base: CastName = None  # the cast of an adapter's base
    four_bit: bool = False  # whether the base's linear layers are quantised first

    @classmethod
    def read(cls, folder: Path) -> "Rounding | None":
        if not (file := folder / FILE).is_file():
            return None
        with explained(f"{file} is damaged. Restore it, or delete it.", DAMAGED):
            record = read_record(file, _FORMAT)
            return cls(record["weights"], record["base"], record["four_bit"])

    def write(self, folder: Path) -> None:
        write_record(folder / FILE, _FORMAT, **asdict(self))

    @property
    def base_dtype(self) -> Any:
        """The dtype that an adapter's base was held in."""
        return _dtype(self.base)

    def round_base(self, module: Any) -> None:
        import torch

        from etude.engine.device.rounding import cast_weights
        from etude.engine.load.four_bit import round_to_four_bits

        if self.four_bit:
            round_to_four_bits(module, self.base_dtype)
        Rounding(weights=self.base).round_weights(module)
        cast_weights(module, torch.float32)

    def round_weights(self, module: Any) -> None:
        from etude.engine.device.rounding import cast, nearest, round_weights

        if how := self.weights:
            round_weights(module, nearest if how == "nearest" else cast, _dtype(how))


def _dtype(how: CastName) -> Any:
    import torch

    return torch.float16 if how == "keyed_fp16" else torch.bfloat16 if how else torch.float32
