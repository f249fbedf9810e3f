"""How a run samples with vLLM."""

from typing import Any

from pydantic import Field

from etude.config.section import Text
from etude.config.tables.endpoint import EndpointSettings


class VllmSettings(EndpointSettings):
    """With a url, a server; without, an engine in each of the trainer's processes."""

    timeout: float = Field(900.0, gt=0)
    """Seconds for one request, which is a whole sample and may wait its turn."""
    concurrency: int = Field(256, ge=1, le=1024)
    """Requests at a time."""
    folder: Text | None = None
    """For a server: where new weights are written, which it must be able to read. Default: the run
    folder."""
    tensor_parallel: int = Field(1, ge=1)
    """With no server: the processes that share one engine. It must divide their number."""
    memory: float = Field(0.3, gt=0, lt=1)
    """With no server: the share of the device's memory that vLLM takes."""
    sleep: bool = True
    """With no server, on a GPU: vLLM gives its memory back during updates."""
    options: dict[str, Any] = {}
    """With no server: more arguments for `vllm.LLM`, such as `max_model_len`."""
    merge_lora: bool | None = None
    """Send merged weights in place of the LoRA adapter, as a data-parallel server always gets.
    Default: true in bf16 and fp16, false in fp32."""
    tolerance: float | None = Field(None, gt=0)
    """The most by which vLLM's log-probs may differ from the trainer's, per token, after weights
    are sent. Default: 0.01 in fp32, 0.1 in bf16 and fp16."""

    def unused(self) -> dict[str, str]:
        if not self.url:
            keys = [*EndpointSettings.model_fields, "folder"]
            return dict.fromkeys(keys, "it is for a server, and vllm.url is not set")
        keys = ["tensor_parallel", "memory", "sleep", "options"]
        return dict.fromkeys(keys, "a server takes that from its own command line")
