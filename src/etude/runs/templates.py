"""The chat template of a checkpoint that an earlier release wrote."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from etude.data.chat.writer import Writer
from etude.engine.load.source import Source
from etude.engine.parallel.state import load_state
from etude.errors import InputError
from etude.runs.folder import RunFolder


def with_whole_template(source: Source, checkpoint: Path, run: RunFolder) -> Source:
    """Those saved the model's own template, without the run's options or the default tool format.

    They did not record whether their rows had tools, so the format is added wherever it is lacking.
    """
    if load_state(checkpoint, "whole_template") or not source.tokenizer.chat_template:
        return source
    data: dict[str, Any] = {}
    with suppress(InputError):  # the checkpoint has left its run, or the config is unreadable
        data = (run.stored_config() or {}).get("data", {})
    if not data.get("chat", True):
        return source
    writer = Writer(source.name, source.tokenizer, data.get("template_options"))
    writer.given_tools = True
    return replace(source, saved_template=writer.exported)
