"""One vLLM server, and the routes of it that a run uses."""

import base64
import io
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from etude.engine.vllm.backend import SCORING, Chunk, VllmJob, VllmPlan, version_of
from etude.engine.vllm.images import unexpanded
from etude.engine.vllm.transfer import reading
from etude.errors import EndpointError, ScoringError, first_line
from etude.remote.endpoint import Endpoint

_CHUNK = 16  # tokens in each part of a reply, as a line for each would keep both sides busy
_PROMPT_SECONDS = 10  # within which a server that is up says what it holds
_data_url = lru_cache(64)(lambda expansion: expansion.image.data_url())


@contextmanager
def expecting_vllm(endpoint: Endpoint) -> Iterator[None]:
    """Report a reply that lacks the fields that are read inside as the server's fault."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        problem = f"does not answer as vLLM does. ({first_line(error)})"
        raise EndpointError(f"vllm: {endpoint.url} {problem}") from error


class Server:
    def __init__(self, plan: VllmPlan, url: str) -> None:
        self._plan, self.endpoint = plan, Endpoint("vllm", plan.settings.of(url))
        self.quick = Endpoint("vllm", plan.settings.of(url, timeout=_PROMPT_SECONDS, retries=0))
        self.streams: set[Future[None]] = set()  # of this rank
        self.problem = ""  # the last that it had

    def pause(self, mode: str) -> None:
        """The caches stay: a new request's salt keeps it from what older weights left there."""
        self.endpoint.request(f"../pause?mode={mode}&clear_cache=false", {})

    def resume(self, tag: str) -> None:
        if self._plan.source.images:  # which has no salt
            self.endpoint.request("../reset_encoder_cache", {}, bytes)
        self.endpoint.request("../update_weight_version", {"new_version": tag})
        self.endpoint.request("../resume", {})

    def unload_adapters(self) -> None:
        """A killed run's too. The adapter routes answer in plain text."""
        for card in self.endpoint.request("models")["data"]:
            if card.get("parent") and card["id"].startswith("etude-"):
                self.endpoint.request("unload_lora_adapter", {"lora_name": card["id"]}, bytes)

    def load_adapter(self, folder: Path, tag: str) -> None:
        with reading(folder):
            body = {"lora_name": tag, "lora_path": str(folder)}
            self.endpoint.request("load_lora_adapter", body, bytes)

    def score(self, ids: Sequence[int], adapter: str | None) -> list[float]:
        body = {"model": adapter, "token_ids": ids, "sampling_params": SCORING, "priority": -1}
        reply = self.endpoint.request("../inference/v1/generate", body)
        pairs = zip(ids[1:], reply["prompt_logprobs"][1:], strict=True)
        return [float(entry[str(token)]["logprob"]) for token, entry in pairs]

    def stream(
        self, job: VllmJob, run: str, base: str, faults: int, receive: Callable[[Chunk], None]
    ) -> tuple[Future[None], Callable[[], Any]]:
        """Start a job, and return its future and a function that aborts it.

        It is sent only once the server has said that it holds weights of this `run`, and never
        again. So no token comes from a server that has restarted. `base` is the tag that needs no
        adapter.
        """
        plan, name, tag = self._plan, uuid4().hex, ""
        ids, shown = unexpanded(job.prompt, plan.source.tokenizer)

        def body(held: Any) -> dict[str, Any]:
            nonlocal tag
            with expecting_vllm(self.endpoint):
                if not (tag := held["weight_version"]).startswith(run):
                    raise EndpointError(self._lost(tag))
            return {
                "request_id": name,
                "model": tag if plan.adapter and tag != base else None,
                "token_ids": ids,
                "content_parts": [{"type": "image_url", "url": _data_url(x)} for x in shown],
                "return_token_ids": bool(shown),
                "sampling_params": plan.sampling_params(job) | {"stream_interval": _CHUNK},
                "cache_salt": tag,
                "stream": True,
            }

        def read(line: bytes) -> None:
            if line.startswith(b"data: {"):
                with expecting_vllm(self.endpoint):
                    receive(self._chunk(json.loads(line.removeprefix(b"data: ")), run, tag))

        def abort() -> Future[Any]:
            """The stream then ends as any other does, with its versions and routes."""
            names = {"request_ids": [f"generate-tokens-{name}"]}
            return self.endpoint.submit("../abort_requests", names, bytes)

        route = "../inference/v1/generate"
        self.streams.add(
            future := self.endpoint.stream(route, "../weight_info", body, read, faults)
        )
        future.add_done_callback(self.streams.discard)
        return future, abort

    def _chunk(self, reply: Any, run: str, tag: str) -> Chunk:
        if "error" in reply:
            raise self.endpoint.error(self.endpoint.url, "failed", str(reply["error"]))
        if not reply["choices"]:  # a server may add a last part that only counts the tokens
            return Chunk()
        [choice] = reply["choices"]
        spans, routes = choice["weight_versions"] or (), choice["routed_experts"]
        for span in spans:
            if not span["version"].startswith(run):
                raise ScoringError(self._lost(span["version"]))
        entries = choice["logprobs"]["content"] or ()
        return Chunk(
            version_of(tag),
            choice["token_ids"],
            [{x["token_id"]: x["logprob"] for x in (e, *e["top_logprobs"])} for e in entries],
            choice["sampling_mask"],
            reply.get("prompt_token_ids"),
            choice["finish_reason"],
            # A request keeps the adapter that it began with, whatever the server's version.
            [(version_of(s["version"]), s["start"]) for s in spans if not self._plan.adapter],
            np.load(io.BytesIO(base64.b64decode(routes))) if routes else None,
        )

    def _lost(self, tag: str) -> str:
        return (
            f"vllm: {self.endpoint.url} holds the weights '{tag:.80}', which are not this run's. "
            "It has restarted, or another run uses it."
        )

    def close(self) -> None:
        """vLLM drops the requests whose connections close."""
        self.endpoint.close()
        self.quick.close()
