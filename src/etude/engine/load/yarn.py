"""A longer context than a model's own, by YaRN (arXiv 2309.00071), as changes to its config."""

from pathlib import Path
from typing import Any

from etude.config.tables.models import YarnSettings
from etude.engine.load.adapters import Adapter
from etude.errors import InputError
from etude.system.records import read_record

YARN_RECORD = "adapter_yarn.json"  # as an adapter has no config of the model's to hold them


def yarn_changes(
    key: str, config: Any, adapters: list[Adapter], settings: YarnSettings | None
) -> dict[str, Any]:
    """Those that the settings ask for, or else those that the adapter was trained with."""
    text = config.get_text_config()
    own, rope = getattr(text, "max_position_embeddings", 0), getattr(text, "rope_parameters", None)
    if not (settings and settings.context) or settings.context <= own:
        files = (Path(each.name) / YARN_RECORD for each in adapters)
        return next((read_record(file, 1)["changes"] for file in files if file.is_file()), {})
    if not (own and rope and rope.get("rope_type") == "default"):
        raise InputError(f"yarn.context: {key} has no plain rotary positions. Remove [yarn].")
    if (original := settings.original_context or own) > own:
        raise InputError(f"yarn.original_context is more than the {own:,} tokens of {key}.")
    yarn = {"rope_type": "yarn", "factor": settings.context / original}
    yarn["original_max_position_embeddings"] = original
    return {"rope_parameters": rope | yarn, "max_position_embeddings": settings.context}
