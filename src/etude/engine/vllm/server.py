"""A vLLM server."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from etude.engine.load.writing import Weights
from etude.engine.vllm.backend import Completion, VllmJob, VllmPlan
from etude.engine.vllm.transfer import Transfer, reading
from etude.errors import EndpointError, first_line
from etude.remote.endpoint import Endpoint
from etude.system.signals import abandonable


@contextmanager
def expecting_vllm(endpoint: Endpoint) -> Iterator[None]:
    """Report a reply that lacks the fields that are read inside as the server's fault."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        problem = f"does not answer as vLLM does. ({first_line(error)})"
        raise EndpointError(f"vllm: {endpoint.url} {problem}") from error


def base_model(endpoint: Endpoint) -> Any:
    """The model's card in the server's list, which has the adapters too."""
    with expecting_vllm(endpoint):
        [card, *_] = (card for card in endpoint.request("models")["data"] if not card.get("parent"))
    return card


class VllmServer:
    shared = True

    def __init__(self, plan: VllmPlan, folder: Path) -> None:
        self._plan, self._rank = plan, plan.hardware.mesh.rank
        self._endpoint = Endpoint("vllm", plan.settings)
        self._model = self._base = self._tag = ""
        device = plan.hardware.device
        self._transfer = None if self._rank else Transfer(folder, device, [self._endpoint])
        self.first_number = self._transfer.first_number if self._transfer else 0

    def awake(self) -> AbstractContextManager[bool]:
        return nullcontext(False)

    def load_weights(self, weights: Weights, tag: str) -> float:
        self._model = self._base = self._base or base_model(self._endpoint)["id"]
        self._tag = tag
        if not self._transfer:
            return 0.0
        self._transfer.prepare(weights, tag)
        with self._updating(tag):
            self._transfer.send(self._endpoint)
        return self._transfer.share

    def load_adapter(self, folder: Path, tag: str) -> None:
        self._model = self._tag = tag
        if self._rank:
            return
        post = self._endpoint.request  # the adapter routes answer in plain text
        with self._updating(tag), reading(folder):
            for card in post("models")["data"]:  # a killed run's too
                if card.get("parent") and card["id"].startswith("etude-"):
                    post("unload_lora_adapter", {"lora_name": card["id"]}, bytes)
            post("load_lora_adapter", {"lora_name": tag, "lora_path": str(folder)}, bytes)

    @contextmanager
    def _updating(self, tag: str) -> Iterator[None]:
        post = self._endpoint.request
        post("../pause?mode=abort", {})
        with expecting_vllm(self._endpoint):
            yield
            if not post("../reset_prefix_cache", {})["success"]:
                raise EndpointError(
                    f"vllm: {self._endpoint.url} could not reset its prefix cache, which holds the "
                    "old weights' work. Let nothing else use the server."
                )
        post("../update_weight_version", {"new_version": tag})
        post("../resume", {})

    def score(self, ids: Sequence[int]) -> list[float] | None:
        if self._rank:  # requests that share a batch would change each other's rounding
            return None
        body = {"prompt": [*ids], "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        with self.serving(), abandonable():
            reply = self._endpoint.request("completions", {"model": self._model} | body)
        with expecting_vllm(self._endpoint):
            pairs = zip(ids[1:], reply["choices"][0]["prompt_logprobs"][1:], strict=True)
            return [float(entry[str(token)]["logprob"]) for token, entry in pairs]

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Check the weights afterwards, as retries could hide a restart that lost them."""
        yield
        with abandonable(), expecting_vllm(self._endpoint):
            if (held := self._endpoint.request("../weight_info")["weight_version"]) != self._tag:
                raise EndpointError(
                    f"vllm: {self._endpoint.url} holds the weights '{held}', not '{self._tag}'. It "
                    "has restarted, or another run uses it."
                )

    def start(self, jobs: Sequence[VllmJob]) -> list[Future[Completion]]:
        return [*map(self._submit, jobs)]

    def _submit(self, job: VllmJob) -> Future[Completion]:
        def parse(content: bytes) -> Completion:
            reply = json.loads(content)
            with expecting_vllm(self._endpoint):
                choice = reply["choices"][0]
                tops = (
                    {int(name.removeprefix("token_id:")): value for name, value in top.items()}
                    for top in choice["logprobs"]["top_logprobs"]
                )
                return self._plan.completion(job, choice["token_ids"], tops)

        body = {"model": self._model, "prompt": job.prompt, **self._plan.sampling_params(job)}
        as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        return self._endpoint.submit("completions", body | as_ids, parse)

    def close(self) -> None:
        """vLLM drops the requests whose connections close."""
        self._endpoint.close()
        if self._transfer:
            self._transfer.close()
