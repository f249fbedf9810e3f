"""Refuse what vLLM cannot serve before any weights load, and then start the sampler."""

import hashlib
import importlib.util
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from etude.config.tables import Settings
from etude.config.unused import no_effect
from etude.engine.decode.request import Ending
from etude.engine.device.hardware import Hardware
from etude.engine.load.policy import Policy
from etude.engine.load.source import Source
from etude.engine.vllm.backend import MAX_PADDING, Backend, Dialect, candidates
from etude.engine.vllm.local import LORA_RANKS, SLEEPS_ON, LocalVllm, fixed_arguments
from etude.engine.vllm.sampler import Progress, VllmSampler
from etude.engine.vllm.server import Routes, VllmServer
from etude.engine.vllm.sync import Sync
from etude.errors import EndpointError, InputError, did_you_mean
from etude.remote.endpoint import at_the_start
from etude.system.files import user_path

_TEMPERATURES = 0.01, 2.0  # vLLM raises a lower one unasked, and refuses a higher one
_READ_SAFETENSORS = "auto", "hf", "safetensors"  # a server reloads as it first loaded


class VllmSetup(ExitStack):
    """As a context, it closes what it starts."""

    def __init__(
        self, settings: Settings, source: Source, hardware: Hardware, processes: int
    ) -> None:
        super().__init__()
        self._settings, self._source, self._hardware = settings, source, hardware
        self._own = own = settings.vllm
        self._adapter = 0 if own.merge_lora else settings.lora.rank
        self._rows = int(source.config.get_text_config().vocab_size)
        # On a CPU, vLLM goes on using a packed copy of a tied head after a reload.
        self._tied = bool(getattr(source.config, "tie_word_embeddings", False))
        self._untied = self._tied and hardware.device.type == "cpu"
        self._check_sampling()
        length = self._check_server() if own.url else self._check_local(processes)
        self.context = min(filter(None, (length, source.context)), default=None)

    @property
    def resident(self) -> int:
        """The bytes of the trainer's device that vLLM holds during an update."""
        sleeps = self._own.sleep and self._hardware.device.type in SLEEPS_ON
        return (
            0 if self._own.url or sleeps else int(self._own.memory * self._hardware.total_memory())
        )

    def _check_sampling(self) -> None:
        lowest, highest = _TEMPERATURES
        for table in ("sample", "eval"):
            value = getattr(self._settings, table).temperature
            if value and not lowest <= value <= highest:
                raise InputError(f"{table}.temperature: vLLM takes {lowest} to {highest:g}.")
        if (padding := self._rows - self._source.vocabulary) > MAX_PADDING:
            raise InputError(
                f"sample.engine: the model's head has {padding:,} rows that are no token, and vLLM "
                f"can rule out only {MAX_PADDING:,}. Use sample.engine=builtin."
            )
        if self._adapter > LORA_RANKS[-1]:
            raise InputError(f"vLLM's adapters end at rank {LORA_RANKS[-1]}. Set vllm.merge_lora.")

    def _check_local(self, processes: int) -> int | None:
        own = self._own
        if not importlib.util.find_spec("vllm"):
            raise InputError(
                "sample.engine is 'vllm', but vLLM is not installed. In a clone of etude, run "
                "`pip install '.[vllm]'`, or name a server with vllm.url."
            )
        if processes % own.tensor_parallel:
            raise InputError(
                f"vllm.tensor_parallel={own.tensor_parallel} must divide the number of processes, "
                f"{processes}. Start more with --nproc."
            )
        if "sleep" in own.model_fields_set and self._hardware.device.type not in SLEEPS_ON:
            raise no_effect("vllm.sleep", "it needs a GPU")
        for key in own.options.keys() & fixed_arguments(own, self._hardware, self._adapter).keys():
            raise InputError(f"vllm.options.{key} is set by etude. Remove it.")
        if own.options:
            from vllm import EngineArgs

            known = [field.name for field in fields(EngineArgs)]
            for key in own.options.keys() - known:
                near = did_you_mean(key, known, "vllm.options.")
                hint = near if near.endswith("?") else "See `vllm serve --help=all`."
                raise InputError(f"vllm.options.{key} is no engine argument of vLLM. {hint}")
        length = own.options.get("max_model_len")
        if length is not None and not (type(length) is int and length > 1):
            raise InputError("vllm.options.max_model_len is a number of tokens, such as 8192.")
        return length

    def _check_server(self) -> int:
        # A server that is up answers these at once.
        quick = self._own.model_copy(update={"timeout": min(self._own.timeout, 60)})
        with closing(Routes("vllm", quick)) as routes, at_the_start(), routes.reading():
            card = routes.base_model()
            faults = self._faults(_description(routes))
            length = int(card["max_model_len"])
        if faults:
            raise InputError(f"vllm: start {routes.url} again with " + ", and ".join(faults) + ".")
        return length

    def _faults(self, described: Any) -> list[str]:
        """How the server should have been started, and was not."""
        config, sample = described["vllm_config"], self._settings.sample
        model, lora = config["model_config"], config["lora_config"] or {}
        dtype = str(self._hardware.dtype).removeprefix("torch.")
        count = candidates(sample.top_k, sample.top_p, self._source.vocabulary)
        needs = {
            "--logprobs-mode processed_logprobs": model["logprobs_mode"] == "processed_logprobs",
            "--generation-config vllm": model["generation_config"] == "vllm",
            f"--dtype {dtype}, the run's precision": model["dtype"].endswith(f".{dtype}"),
            "no quantization": not model["quantization"],
            "--load-format auto": config["load_config"]["load_format"] in _READ_SAFETENSORS,
            f"--max-logprobs {count}, for top-p or top-k": not 0 <= model["max_logprobs"] < count,
        }
        self._untied = self._tied and "CPU" in config["parallel_config"]["worker_cls"]
        if self._untied:
            flags = """--hf-overrides '{"tie_word_embeddings": false}'"""
            needs[flags] = (model["hf_overrides"] or {}).get("tie_word_embeddings") is False
        if self._adapter:
            rank = min(rank for rank in LORA_RANKS if rank >= self._adapter)
            flags = f"--enable-lora --max-lora-rank {rank} (or set vllm.merge_lora)"
            needs[flags] = lora.get("max_lora_rank", 0) >= self._adapter
            variable = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
            needs[f"{variable}=1"] = described["vllm_env"].get(variable)
        return [need for need, met in needs.items() if not met]

    def start(
        self, policy: Policy, ending: Ending, progress: Callable[[], Progress]
    ) -> VllmSampler:
        own, source, hardware = self._own, self._source, self._hardware
        dialect = Dialect(ending.stop_ids, source.vocabulary, self._rows)
        backend: Backend
        if own.url:
            # A folder of this run's own, since it is emptied.
            out = user_path(self._settings.out).resolve()
            name = f".vllm-{hashlib.blake2b(bytes(out), digest_size=4).hexdigest()}"
            folder = user_path(own.folder or out).resolve() / name
            backend = VllmServer(own, dialect, folder)
        else:
            folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="etude-vllm-")))
            backend = LocalVllm(
                own, dialect, source, hardware, self._adapter, folder / "config", self._untied
            )
            folder /= "adapters"
        tolerance = own.tolerance or (0.01 if hardware.dtype == torch.float32 else 0.1)
        sync = Sync(
            policy, source, backend, folder, adapter=bool(self._adapter),
            untied=self._untied, tolerance=tolerance, context=self.context,
        )  # fmt: skip
        self.callback(sync.clear)
        self.callback(backend.close)
        staleness = own.staleness if own.ahead else 0
        ending = replace(ending, context=self.context)
        return VllmSampler(policy, backend, sync, ending, staleness, progress)


def _description(routes: Routes) -> Any:
    try:
        return routes.request("../server_info?config_format=json")
    except EndpointError as error:
        if error.status != 404:
            raise
        raise InputError(
            f"vllm: {routes.url} has no routes for weights. Start it with VLLM_SERVER_DEV_MODE=1, "
            "on a port that only you can reach."
        ) from error
