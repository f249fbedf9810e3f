"""The commands' settings. A method's or a reward's own sit beside it.

They are all here, not beside the engine, so that a mistyped key is refused before torch loads.

The string under a setting is its entry in the manual, which scripts/settings-page writes. If it
ends in "Default: ….", that stands for the default.
"""

from etude.config.tables.data import DataSettings, ImageSettings, MixSettings, PlainTextSettings
from etude.config.tables.env import EnvSettings
from etude.config.tables.models import FrozenSettings, LoraSettings, MoeSettings, TeacherSettings
from etude.config.tables.rewards import RewardSettings
from etude.config.tables.sampling import MAX_KEPT, VllmSettings
from etude.config.tables.top import FORMAT, Settings
from etude.config.tables.training import OptimSettings
from etude.config.tables.writing import SamplingSettings

# Those of `etude eval` are a kind of `Settings`.
CommandSettings = Settings | SamplingSettings

__all__ = [
    "FORMAT",
    "MAX_KEPT",
    "CommandSettings",
    "DataSettings",
    "EnvSettings",
    "FrozenSettings",
    "ImageSettings",
    "LoraSettings",
    "MixSettings",
    "MoeSettings",
    "OptimSettings",
    "PlainTextSettings",
    "RewardSettings",
    "SamplingSettings",
    "Settings",
    "TeacherSettings",
    "VllmSettings",
]
