"""The settings of `etude chat`: those of `etude sample` that say how one model is prompted."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field

from etude.config.reading import DESCRIBED, checked, merge, read_values
from etude.config.section import dotted, leaves
from etude.config.tables.writing import SamplingSettings
from etude.config.unused import no_effect, refuse_unused, within
from etude.errors import InputError
from etude.system.files import user_path
from etude.system.run_paths import is_run, run_of

_FROM_A_RUN = (
    "data.system", "data.chat", "data.template_options", "sample.opening", "env.tools",
    "env.max_turns", "env.max_tokens", "env.max_result", "env.timeout",
)  # fmt: skip
_READ = (
    *_FROM_A_RUN, "tokenizer", "seed", "device", "precision", "data.chat_template",
    "sample.max_new_tokens", "sample.temperature", "sample.top_p", "sample.top_k",
)  # fmt: skip


class ChatSettings(SamplingSettings):
    compile: bool = False
    notes: list[str] = Field([], exclude=True)

    @classmethod
    def read(cls, model: str, file: str | None, overrides: Mapping[str, Any]) -> Self:
        if file is not None:
            raise InputError(f"'{file}' is not a key=value. etude chat takes one model.")
        typed = dotted(read_values(None, overrides))
        for key in (key for key in typed if not within(key, *_READ)):
            raise no_effect(key, f"etude chat reads only {', '.join(_READ)}")
        values: dict[str, Any] = {"model": model, "out": "-.jsonl", "data": {"train": "-"}}
        run = run_of(user_path(model)) or user_path(model)
        config = run / "config.toml"
        stored = dotted(read_values(config, {})) if is_run(run) and config.is_file() else {}
        trained = {key: value for key, value in stored.items() if within(key, *_FROM_A_RUN)}
        if any(DESCRIBED.fullmatch(str(tool)) for _, tool in leaves(trained.get("env.tools"))):
            del trained["env.tools"]
            values["notes"] = ["The run's tools were Python objects. Name them with env.tools=…"]
        merge(values, trained)
        merge(values, overrides)
        refuse_unused(settings := checked(cls, values), typed=typed)
        return settings
