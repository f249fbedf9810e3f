"""The settings as a run uses them: every default filled in, and nothing that has no effect."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from etude.config.section import Section
from etude.config.tables.endpoint import EndpointSettings
from etude.engine.load.source import fingerprint, weight_sample
from etude.errors import InputError
from etude.methods.method import Method

# What may change when a run is continued. The rest makes it another run.
_FREE = (
    "out", "steps", "epochs", "device", "eval", "checkpoint", "sample.kv_budget",
    "optim.token_budget", "optim.activation_checkpointing", "max_time", "parallel",
    "frozen.offload", "sample.engine", "vllm", "trackers", "data.eval", "data.eval_split",
    "data.eval_subset",
)  # fmt: skip
_ACCESS = (*EndpointSettings.model_fields, "time_limit", "thread")
_DATA = ("data.train", "data.eval")


def _within(key: str, *tables: str) -> bool:
    return any(f"{key}.".startswith(f"{table}.") for table in tables)


def _walk(section: Section, prefix: str = "") -> Iterator[tuple[str, Section, str]]:
    """Each setting's dotted key, with its section and its name there."""
    for name, value in section:
        if isinstance(value, Section):
            yield from _walk(value, f"{prefix}{name}.")
        elif prefix + name == "teachers":
            for teacher, table in value.items():
                yield from _walk(table, f"teachers.{teacher}.")
        else:
            yield prefix + name, section, name


def _unused(method: Method) -> dict[str, str]:
    settings, name = method.settings, method.name
    samples_to_validate = method.samples or settings.rewards
    unused = {key: why for m in (method, *method.included) for key, why in m.unused().items()}
    if not method.uses_teacher:
        unused["teacher"] = unused["teachers"] = f"{name} has no teacher"
    built_in = type(method).__module__.startswith("etude.")  # a user's may load models of its own
    if built_in and not (method.uses_teacher or (method.uses_reference and not settings.lora.rank)):
        unused["frozen"] = "this run has no separate teacher or reference model"
    if method.samples:
        if settings.data.overlong == "truncate":
            unused["data.overlong"] = "only SFT replies are truncated; a prompt is never cut"
    else:
        keys = ["group_size", "max_new_tokens", "temperature", "importance_cap"]
        keys += [
            "opening",
            "after_thinking",
            "top_p",
            "top_k",
            "importance_level",
            "importance_mode",
        ]
        unused |= {f"sample.{key}": f"{name} does not sample (see [eval])" for key in keys}
        unused["vllm.ahead"] = unused["vllm.staleness"] = f"{name} does not sample to train"
    if not settings.data.validates:
        reason = "there is no validation data (data.eval or data.holdout)"
        unused["eval"] = unused["checkpoint.best"] = reason
        if not method.samples:
            unused |= dict.fromkeys(["rewards", "sample.kv_budget"], reason)
    elif not samples_to_validate:
        keys = ["samples", "max_new_tokens", "temperature", "top_p", "top_k"]
        keys = [*(f"eval.{key}" for key in keys), "sample.kv_budget"]
        unused |= dict.fromkeys(keys, f"with no rewards, {name} does not sample to validate")
    if "sample.kv_budget" in unused:  # nothing is ever sampled
        unused["sample.engine"] = unused["sample.kv_budget"]
    if settings.sample.engine == "builtin":
        unused["vllm"] = "sample.engine is not 'vllm'"
    else:
        unused["sample.kv_budget"] = "vLLM sizes its own cache"
        if not settings.lora.rank:
            unused["vllm.merge_lora"] = "lora.rank is 0"
    return unused


def _plain(value: Any) -> Any:
    """A value that TOML can hold. Objects are described, well enough to tell two runs apart."""
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Section) or type(value) is dict:
        return {str(key): _plain(item) for key, item in dict(value).items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value if item is not None]
    if isinstance(value, nn.Module):
        sample = weight_sample(value.parameters(), torch.float32)
        return f"<{type(value).__name__} {fingerprint(sample)}>"
    return f"<{getattr(value, '__qualname__', type(value).__name__)}>"


def _rows(value: Any) -> Any:
    if type(value) is dict:
        return {
            name: _plain(dict(part) | {"path": _rows(part.path)}) for name, part in value.items()
        }
    return value if isinstance(value, str) else "<rows>"


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """What nested tables and lists hold, by dotted key. A list's entries are numbered from 1."""
    if isinstance(value, Section | dict | list | tuple):
        items = enumerate(value, 1) if isinstance(value, list | tuple) else dict(value).items()
        for name, item in items:
            yield from leaves(item, f"{key}.{name}" if key else str(name))
    elif value is not None:
        yield key, value


class Resolved:
    def __init__(self, method: Method) -> None:
        """Refuses any setting that was given and would have no effect."""
        self.settings, unused = method.settings, _unused(method)
        self._values: dict[str, Any] = {}
        self._raw: dict[str, Any] = {}
        self._given: set[str] = set()
        walk = [*_walk(method.settings)]
        walk += [x for m in (method, *method.included) for x in _walk(m.options, f"{m.name}.")]
        for key, section, name in walk:
            value = getattr(section, name)
            reasons = [why for table, why in unused.items() if _within(key, table)]
            reason = reasons[0] if reasons else section.unused().get(name)
            if name in section.model_fields_set and value != []:
                if reason:
                    raise InputError(f"{key} would have no effect: {reason}. Remove it.")
                self._given.add(key)
            if not reason and value is not None:
                self._values[key] = (_rows if key in _DATA else _plain)(value)
                self._raw[key] = None if key in _DATA else value

    def tables(self) -> dict[str, Any]:
        tables: dict[str, Any] = {}
        for key, value in self._values.items():
            *path, name = key.split(".")
            table = tables
            for part in path:
                table = table.setdefault(part, {})
            table[name] = value
        return tables

    def named(self) -> Iterator[tuple[str, Any]]:
        """The defining settings as they were given, objects too, but for the rows."""
        return (pair for pair in leaves(self._raw) if not _within(pair[0], *_FREE))

    def differences(self, stored: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
        """Each defining key whose value is not the stored config's, with the old and the new."""
        flat = dict(self._flatten(stored))
        # A key that the stored config lacks and the user did not set is a later release's.
        for setting in sorted(flat.keys() | self._given):
            old, new = (dict(leaves(own.get(setting), setting)) for own in (flat, self._values))
            for key in old | new:
                free = _within(key, *_FREE) or key.rpartition(".")[2] in _ACCESS
                if not free and old.get(key) != new.get(key):
                    yield key, old.get(key, "unset"), new.get(key, "unset")

    def _flatten(self, table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for name, value in table.items():
            if isinstance(value, dict) and prefix + name not in self._values:
                yield from self._flatten(value, f"{prefix}{name}.")
            else:
                yield prefix + name, value
