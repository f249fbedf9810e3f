"""A vLLM server. Weights reach it through a folder that both sides see."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from etude.config.tables import VllmSettings
from etude.engine.vllm.backend import Completion, Dialect, VllmJob, Weights
from etude.errors import EndpointError, ScoringError, first_line
from etude.remote.endpoint import Endpoint
from etude.system.signals import abandonable

_FILE_BYTES = 2 << 30  # of weights held in host memory at once


class Routes(Endpoint):
    _closed = False

    async def _send(self, client: Any, url: str, body: Mapping[str, Any] | None) -> Any:
        if self._closed:  # or a batch ahead that had yet to start would keep the process alive
            raise EndpointError(f"vllm: the run on {self.url} has ended.")
        return await super()._send(client, url, body)

    def _parsed(self, url: str, content: bytes) -> Any:
        """The adapter routes say that all went well in plain text."""
        return {} if url.endswith("_lora_adapter") else json.loads(content)

    def close(self) -> None:
        """vLLM drops the requests whose connections close."""
        self._closed = True
        super().close()

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            problem = f"does not answer as vLLM does. ({first_line(error)})"
            raise EndpointError(f"vllm: {self.url} {problem}") from error

    def base_model(self) -> Any:
        """Its card in the list of models, which has the adapters too."""
        with self.reading():
            return [card for card in self.request("models")["data"] if not card.get("parent")][0]  # noqa: RUF015


class VllmServer:
    shared = True

    def __init__(self, settings: VllmSettings, dialect: Dialect, folder: Path, rank: int) -> None:
        self._rank = rank
        self._settings, self._dialect, self._folder = settings, dialect, folder
        self._routes = Routes("vllm", settings)
        self._model = self._base = self._tag = ""
        self._threads = ThreadPoolExecutor(settings.concurrency)

    def awake(self) -> AbstractContextManager[bool]:
        return nullcontext(False)

    def load_weights(self, weights: Weights, tag: str) -> None:
        self._model = self._base = self._base or self._routes.base_model()["id"]
        self._tag = tag
        if self._rank:
            return
        folder, post = self._folder / tag, self._routes.request
        try:
            _write(weights, folder)
            with self._updating(tag):
                post("../collective_rpc", {"method": "reset_weights"})
                place = {"weights_path": str(folder)}
                post("../collective_rpc", {"method": "reload_weights", "kwargs": place})
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def load_adapter(self, folder: Path, tag: str) -> None:
        self._model = self._tag = tag
        if self._rank:
            return
        post = self._routes.request
        with self._updating(tag):
            for card in post("models")["data"]:  # a killed run's too
                if card.get("parent") and card["id"].startswith("etude-"):
                    post("unload_lora_adapter", {"lora_name": card["id"]})
            post("load_lora_adapter", {"lora_name": tag, "lora_path": str(folder)})

    @contextmanager
    def _updating(self, tag: str) -> Iterator[None]:
        post = self._routes.request
        post("../pause?mode=abort", {})
        with self._routes.reading():
            try:
                yield
            except EndpointError as error:
                advice = f"The server must be able to read {self._folder}; see vllm.folder."
                raise EndpointError(f"{error}\n{advice}", error.status) from error
            if not post("../reset_prefix_cache", {})["success"]:
                raise EndpointError(
                    f"vllm: {self._routes.url} could not reset its prefix cache, which holds the "
                    "old weights' work. Let nothing else use the server."
                )
        post("../update_weight_version", {"new_version": tag})
        post("../resume", {})

    def score(self, ids: Sequence[int]) -> list[float] | None:
        if self._rank:  # requests that share a batch would change each other's rounding
            return None
        body = {"prompt": [*ids], "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        with self.serving(), abandonable():
            choice = self._complete(body)
        with self._routes.reading():
            pairs = zip(ids[1:], choice["prompt_logprobs"][1:], strict=True)
            return [float(entry[str(token)]["logprob"]) for token, entry in pairs]

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Retries bridge a restart, after which the server has its first weights again."""
        yield
        with abandonable(), self._routes.reading():
            if (held := self._routes.request("../weight_info")["weight_version"]) != self._tag:
                raise EndpointError(
                    f"vllm: {self._routes.url} holds the weights '{held}', not '{self._tag}'. It "
                    "has restarted, or another run uses it."
                )

    def start(self, jobs: Sequence[VllmJob]) -> list[Future[Completion]]:
        return [self._threads.submit(self._generate, job) for job in jobs]

    def _generate(self, job: VllmJob) -> Completion:
        as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        choice = self._complete({"prompt": job.prompt, **self._dialect.parameters(job), **as_ids})
        with self._routes.reading():
            tops = (
                {int(name.removeprefix("token_id:")): value for name, value in top.items()}
                for top in choice["logprobs"]["top_logprobs"]
            )
            return self._dialect.completion(job, choice["token_ids"], tops)

    def _complete(self, body: dict[str, Any]) -> Any:
        reply = self._routes.request("completions", {"model": self._model} | body)
        with self._routes.reading():
            return reply["choices"][0]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._routes.close()


def _write(weights: Weights, folder: Path) -> None:
    held: dict[str, Tensor] = {}
    files: dict[str, str] = {}

    def flush() -> None:
        file = f"model-{len(files):06}.safetensors"
        save_file(held, folder / file)
        files.update(dict.fromkeys(held, file))
        held.clear()

    with writing(folder):
        for name, tensor in weights:
            if sum(each.nbytes for each in held.values()) > _FILE_BYTES:
                flush()
            held[name] = tensor.to("cpu", copy=True).contiguous()
        flush()
        index = json.dumps({"weight_map": files})
        (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8")


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except (OSError, SafetensorError) as error:
        raise ScoringError(
            f"vllm.folder: cannot write the weights to {folder}. ({first_line(error)})"
        ) from error
