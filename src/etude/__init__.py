"""Post-train language models on their own samples.

The names here are etude's public interface. Its submodules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from etude.commands.train import Result, train
    from etude.config.section import Section
    from etude.engine.update.batch import Batch
    from etude.engine.update.gradients import Loss
    from etude.episode import Episode, Task
    from etude.errors import InputError, TrainingError
    from etude.methods.method import Method

__all__ = [
    "Batch",
    "Episode",
    "InputError",
    "Loss",
    "Method",
    "Result",
    "Section",
    "Task",
    "TrainingError",
    "train",
]

_HOMES = (
    "errors", "episode", "config.section", "engine.update.gradients", "methods.method",
    "commands.train",
)  # fmt: skip


def __getattr__(name: str) -> Any:
    """Imports on first use, as torch takes seconds and the command's help does not need it."""
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := import_module(f"etude.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'etude' has no attribute '{name}'")
