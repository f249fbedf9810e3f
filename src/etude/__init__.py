"""Post-train language models on their own samples.

The names here are etude's public interface. Its submodules are private.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from etude.commands.check import check as check
    from etude.commands.evaluate.job import evaluate as evaluate
    from etude.commands.export import export as export
    from etude.commands.sample.job import Samples as Samples
    from etude.commands.sample.job import sample as sample
    from etude.commands.train import Result as Result
    from etude.commands.train import train as train
    from etude.config.section import Section as Section
    from etude.engine.update.batch import Batch as Batch
    from etude.engine.update.gradients import Loss as Loss
    from etude.episode import Episode as Episode
    from etude.episode import Task as Task
    from etude.errors import InputError as InputError
    from etude.errors import TrainingError as TrainingError
    from etude.methods.dpo import DPO as DPO
    from etude.methods.grpo import GRPO as GRPO
    from etude.methods.kto import KTO as KTO
    from etude.methods.method import Method as Method
    from etude.methods.opd.method import OPD as OPD
    from etude.methods.ppo.method import PPO as PPO
    from etude.methods.presets import CISPO as CISPO
    from etude.methods.presets import DAPO as DAPO
    from etude.methods.presets import GSPO as GSPO
    from etude.methods.presets import RLOO as RLOO
    from etude.methods.presets import DrGRPO as DrGRPO
    from etude.methods.reward_model import RewardModel as RewardModel
    from etude.methods.sdpo.method import SDPO as SDPO
    from etude.methods.sft import SFT as SFT

_HOMES = {
    name: home
    for home, names in {
        "commands.check": "check",
        "commands.evaluate.job": "evaluate",
        "commands.export": "export",
        "commands.sample.job": "Samples sample",
        "commands.train": "Result train",
        "config.section": "Section",
        "engine.update.batch": "Batch",
        "engine.update.gradients": "Loss",
        "episode": "Episode Task",
        "errors": "InputError TrainingError",
        "methods.dpo": "DPO",
        "methods.grpo": "GRPO",
        "methods.kto": "KTO",
        "methods.method": "Method",
        "methods.opd.method": "OPD",
        "methods.ppo.method": "PPO",
        "methods.presets": "CISPO DAPO DrGRPO GSPO RLOO",
        "methods.reward_model": "RewardModel",
        "methods.sdpo.method": "SDPO",
        "methods.sft": "SFT",
    }.items()
    for name in names.split()
}

if not TYPE_CHECKING:  # or a type checker would accept any name
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        """Imports on first use, as torch takes seconds and the command's help does not need it."""
        if name not in _HOMES:
            raise AttributeError(f"module 'etude' has no attribute '{name}'")
        return getattr(import_module(f"etude.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


# oneDNN keeps code and buffers for each shape that it has met, and ours seldom come again.
for _name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_name, "128")

# An OpenMP thread spins for milliseconds before it sleeps. On a busy machine it then burns the
# time that the thread which it waits for needs. The runtimes read these as torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    os.environ.setdefault("KMP_BLOCKTIME", "1")
