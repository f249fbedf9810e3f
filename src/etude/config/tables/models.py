"""The policy's adapter, and the models that do not train."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from etude.config.section import Named, Section, Text, as_list
from etude.config.tables.endpoint import EndpointSettings


class LoraSettings(Section):
    rank: int = Field(0, ge=0)
    """The adapter's rank. 0 trains every weight."""
    alpha: float = Field(32.0, gt=0)
    """The adapter is scaled by `alpha / rank`."""
    targets: Literal["all-linear"] | Annotated[list[Text], Field(min_length=1)] = "all-linear"
    """The names of the layers to adapt. `all-linear` is
    [the text side's linear layers](models.md#what-lora-adapts), and may stand in a list, as in
    `["all-linear", "embed_tokens", "lm_head"]`."""
    four_bit: bool = False
    """QLoRA: hold the base's linear layers, but not its head, in 4 bits. It needs bitsandbytes."""

    def unused(self) -> dict[str, str]:
        keys = [] if self.rank else ["alpha", "targets", "four_bit"]
        return dict.fromkeys(keys, "lora.rank is 0")


class YarnSettings(Section):
    context: int | None = Field(None, ge=1)
    """The tokens that the policy, its reference and local teachers are stretched to read. A model
    that reads as many already is left as it is."""
    original_context: int | None = Field(None, ge=1)
    """The context that they were trained on, such as Qwen3's 32,768. Default: each one's own."""

    def unused(self) -> dict[str, str]:
        return {} if self.context else {"original_context": "yarn.context is not set"}


class MoeSettings(Section):
    balance: float = Field(0.0, ge=0)
    """The weight of a loss that spreads tokens evenly over the experts. 0.001 is usual."""
    replay: bool = False
    """Train each sampled token through the experts that the built-in sampler sent it to."""


class _ModelSettings(Section):
    """A base of its own, so that these keys come first in configs and suggestions."""

    model: Named = None
    """Named as the top-level `model` is; with `url`, the name that the server gives it."""
    tokenizer: Named = None
    """Another tokenizer's name, or the object. Default: that of `model`."""


class TeacherSettings(EndpointSettings, _ModelSettings):
    temperature: float | None = Field(None, gt=0)
    """The teacher's own temperature. Default: `sample.temperature`."""
    align: Literal["auto", "bytes"] = "auto"
    """`auto` aligns tokens by their bytes if the vocabularies differ; `bytes` always does."""
    top_k: int | None = Field(None, ge=1)
    """How many of its likeliest tokens a remote teacher gives. Default: `opd.top_k`, or else 20."""

    def unused(self) -> dict[str, str]:
        if self.model is None:
            return dict.fromkeys(type(self).model_fields, "teacher.model is not set")
        keys = [] if self.url else [*EndpointSettings.model_fields, "top_k"]
        return dict.fromkeys(keys, "the teacher has no url")


class NamedTeacherSettings(TeacherSettings):
    """One teacher of several, as `[teachers.NAME]`."""

    model: Named
    """As `teacher.model`."""
    sources: Annotated[list[Text], BeforeValidator(as_list), Field(min_length=1)]
    """The rows that it grades, by their data set's name in a mix or their `data_source`. Default:
    NAME."""


class FrozenSettings(Section):
    offload: bool = False
    """On CUDA: keep the teachers' and the reference's weights in CPU memory until a layer runs."""
    four_bit: bool = False
    """Hold their linear layers, except the head, in 4-bit NF4. It needs bitsandbytes."""

    def unused(self) -> dict[str, str]:
        return {"offload": "4-bit weights stay on the device"} if self.four_bit else {}
