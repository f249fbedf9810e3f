"""How a run samples with vLLM."""

from typing import Any

from pydantic import Field, field_validator

from etude.config.section import Text, as_list
from etude.config.tables.endpoint import EndpointSettings


class VllmSettings(EndpointSettings):
    """With `url` or `gpus`, servers; without, an engine in each of the trainer's processes."""

    url: Text | list[Text] | None = None  # type: ignore[assignment]
    """A server, such as `http://localhost:8000`, or a list of them."""
    gpus: int = Field(0, ge=0)
    """Start servers on this machine's last so many GPUs, and end them with the run."""
    timeout: float = Field(900.0, gt=0)
    """Seconds for a server to load weights, or to send a sample's next tokens, which may have to
    wait their turn."""
    concurrency: int = Field(256, ge=1, le=1024)
    """Samples at a time, from each process to each server."""
    folder: Text | None = None
    """For a server: where new weights are written, which it must be able to read. Default: the run
    folder."""
    tensor_parallel: int = Field(1, ge=1)
    """With no `url`: the GPUs of one engine. It must divide `gpus`, or else the processes."""
    memory: float = Field(0.3, gt=0, lt=1)
    """With no server: the share of the device's memory that vLLM takes."""
    sleep: bool = True
    """With no server, on a GPU: vLLM gives its memory back during updates."""
    options: dict[str, Any] = {}
    """With no `url`: more of vLLM's engine arguments, such as `max_model_len`."""
    merge_lora: bool | None = None
    """Send merged weights in place of the LoRA adapter, as a data-parallel server always gets.
    Default: true in bf16 and fp16, false in fp32."""
    tolerance: float | None = Field(None, gt=0)
    """The most by which vLLM's log-probs may differ from the trainer's, per token, after weights
    are sent. Default: 0.01 in fp32, 0.1 in bf16 and fp16."""

    @field_validator("url")
    @classmethod
    def _holds_no_secret(cls, url: Any) -> Any:
        urls = [*map(EndpointSettings._holds_no_secret, as_list(url))]
        if not urls or len({str(x).rstrip("/").removesuffix("/v1") for x in urls}) < len(urls):
            raise ValueError("vllm.url names at least one server, and each only once")
        return url

    @property
    def served(self) -> bool:
        return bool(self.url or self.gpus)

    def of(self, url: str, **changes: Any) -> EndpointSettings:
        """The settings for one of the servers."""
        return self.model_copy(update={"url": url, **changes})

    def unused(self) -> dict[str, str]:
        if self.url:
            keys = ["gpus", "tensor_parallel", "memory", "sleep", "options"]
            return dict.fromkeys(keys, "a server at vllm.url takes that from its own command line")
        if self.gpus:
            keys = ["url", "api_key_env", "memory", "sleep"]
            return dict.fromkeys(keys, "vllm.gpus starts servers that have GPUs to themselves")
        keys = [*EndpointSettings.model_fields, "folder"]
        return dict.fromkeys(keys, "it is for a server, and neither vllm.url nor vllm.gpus is set")
