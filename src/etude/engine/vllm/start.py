"""Refuse what vLLM cannot serve before any weights load, and then start the sampler."""

import hashlib
import importlib.util
import math
import tempfile
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from etude.config.tables import Settings
from etude.config.unused import no_effect
from etude.engine.decode.params import StopCriteria
from etude.engine.device.hardware import Hardware
from etude.engine.device.memory import ModelSize
from etude.engine.load.policy import Policy
from etude.engine.load.source import Source
from etude.engine.vllm.backend import MAX_PADDING, Backend, VllmFormat, candidates
from etude.engine.vllm.local import LORA_RANKS, SLEEPS_ON, LocalVllm, fixed_arguments
from etude.engine.vllm.sampler import Progress, VllmSampler
from etude.engine.vllm.server import VllmServer, base_model, expecting_vllm
from etude.engine.vllm.sync import WeightSync
from etude.errors import EndpointError, InputError, did_you_mean
from etude.remote.endpoint import Endpoint, at_the_start
from etude.system.files import user_path

_TEMPERATURES = 0.01, 2.0  # vLLM raises a lower one unasked, and refuses a higher one
_READ_SAFETENSORS = "auto", "hf", "safetensors"  # a server reloads as it first loaded
_SMALLER_CACHE = "sliding_window", "attention_chunk_size", "kv_lora_rank"  # in a model's config


class VllmSetup(ExitStack):
    """Checks the settings, and later starts the sampler. Leaving the context stops vLLM."""

    def __init__(
        self, settings: Settings, source: Source, hardware: Hardware, starts: bool
    ) -> None:
        """`starts` is false for a run that is only planned, which needs no vLLM installed."""
        super().__init__()
        self.warnings: list[str] = []
        self._settings, self._source, self._hardware = settings, source, hardware
        self._vllm = vllm = settings.vllm
        # vLLM adds an adapter's term to an output that it has rounded, so in bf16 it may vanish.
        merges = hardware.dtype != torch.float32 if vllm.merge_lora is None else vllm.merge_lora
        self._adapter = 0 if merges else settings.lora.rank
        self._head_size = int(source.config.get_text_config().vocab_size)
        # On a CPU, vLLM goes on using a packed copy of a tied head after a reload.
        self._tied = bool(getattr(source.config, "tie_word_embeddings", False))
        self._untied = self._tied and hardware.device.type == "cpu"
        self._check_sampling()
        length = self._check_server() if vllm.url else self._check_local(starts)
        self.context = min(filter(None, (length, source.context)), default=None)
        if self._share and hardware.device.type == "cuda":
            self._check_memory()

    @property
    def _share(self) -> int:
        """The bytes of the trainer's device that vLLM takes."""
        return 0 if self._vllm.url else int(self._vllm.memory * self._hardware.total_memory())

    @property
    def sleeping(self) -> int:
        """The bytes of the trainer's device that vLLM gives back for an update."""
        return self._share * (self._vllm.sleep and self._hardware.device.type in SLEEPS_ON)

    @property
    def resident(self) -> int:
        """The bytes of the trainer's device that vLLM keeps during an update."""
        return self._share - self.sleeping

    def _check_memory(self) -> None:
        """vLLM starts only with room for the weights and for one sequence of its full length."""
        vllm, size = self._vllm, ModelSize.of(self._source.skeleton())
        config, each = self._source.config.get_text_config(), self._hardware.dtype.itemsize
        weights = each * size.parameters / vllm.tensor_parallel
        weights -= vllm.options.get("cpu_offload_gb", 0) * 2**30
        # A cache that may be smaller than a plain one is left for vLLM to judge.
        smaller = any(getattr(config, name, None) for name in _SMALLER_CACHE)
        smaller |= any(key.startswith("kv_cache") for key in vllm.options)
        tokens = 0 if smaller else self.context or 0
        cache = each * size.cached * tokens / vllm.tensor_parallel
        if weights + cache <= self._share:
            return
        share = math.ceil(20 * (weights + cache) / self._hardware.total_memory() + 1) / 20
        ways = {
            f"set vllm.memory={share:g}": share < 1,
            "lower vllm.options.max_model_len": weights < self._share,
            "raise vllm.tensor_parallel": True,
        }
        raise InputError(
            f"vllm.memory={vllm.memory:g} gives vLLM {self._share / 1e9:.1f} GB of each GPU, but "
            f"its weights take {weights / 1e9:.1f} GB"
            + f", and one sequence of {tokens:,} tokens {cache / 1e9:.1f} GB more" * bool(tokens)
            + f". Either {', '.join(filter(ways.get, ways))}, or name a server with vllm.url."
        )

    def _check_sampling(self) -> None:
        lowest, highest = _TEMPERATURES
        for table in ("sample", "eval"):
            value = getattr(self._settings, table).temperature
            if value and not lowest <= value <= highest:
                raise InputError(f"{table}.temperature: vLLM takes {lowest} to {highest:g}.")
        if (padding := self._head_size - self._source.vocabulary) > MAX_PADDING:
            raise InputError(
                f"sample.engine: the model's head has {padding:,} rows that are no token, and vLLM "
                f"can rule out only {MAX_PADDING:,}. Use sample.engine=builtin."
            )
        if self._adapter > LORA_RANKS[-1]:
            raise InputError(f"vLLM's adapters end at rank {LORA_RANKS[-1]}. Set vllm.merge_lora.")

    def _check_local(self, starts: bool) -> int | None:
        vllm, processes = self._vllm, self._hardware.mesh.processes
        if not (installed := importlib.util.find_spec("vllm")):
            self.warnings.append(
                "sample.engine is 'vllm', but vLLM is not installed. In a clone of etude, run "
                "`pip install '.[vllm]'`, or name a server with vllm.url."
            )
            if starts:
                raise InputError(*self.warnings)
        if processes % vllm.tensor_parallel:
            raise InputError(
                f"vllm.tensor_parallel={vllm.tensor_parallel} must divide the number of processes, "
                f"{processes}. Start more with --nproc."
            )
        if "sleep" in vllm.model_fields_set and self._hardware.device.type not in SLEEPS_ON:
            raise no_effect("vllm.sleep", "it needs a GPU")
        for key in (
            vllm.options.keys() & fixed_arguments(vllm, self._hardware, self._adapter).keys()
        ):
            raise InputError(f"vllm.options.{key} is set by etude. Remove it.")
        if vllm.options and installed:
            from vllm import EngineArgs

            known = [field.name for field in fields(EngineArgs)]
            for key in vllm.options.keys() - known:
                near = did_you_mean(key, known, "vllm.options.")
                hint = near if near.endswith("?") else "See `vllm serve --help=all`."
                raise InputError(f"vllm.options.{key} is no engine argument of vLLM. {hint}")
        if not isinstance(vllm.options.get("cpu_offload_gb", 0), int | float):
            raise InputError("vllm.options.cpu_offload_gb is a number, such as 10.")
        length = vllm.options.get("max_model_len")
        if length is not None and not (type(length) is int and length > 1):
            raise InputError("vllm.options.max_model_len is a number of tokens, such as 8192.")
        return length

    def _check_server(self) -> int:
        # A server that is up answers these at once.
        quick = self._vllm.model_copy(update={"timeout": min(self._vllm.timeout, 60)})
        with closing(Endpoint("vllm", quick)) as server, at_the_start(), expecting_vllm(server):
            card = base_model(server)
            faults = self._faults(_description(server))
            length = int(card["max_model_len"])
        if faults:
            raise InputError(f"vllm: start {server.url} again with " + ", and ".join(faults) + ".")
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
        parallel = config["parallel_config"]
        for kind in ("external", "hybrid"):
            flag = f"no --data-parallel-{kind}-lb, under which weights reach only some replicas"
            needs[flag] = not parallel.get(f"data_parallel_{kind}_lb")
        # An adapter is known only to the process that answered, so replicas get merged weights.
        if max(parallel["data_parallel_size"], parallel.get("_api_process_count", 1)) > 1:
            self._adapter = 0
        self._untied = self._tied and "CPU" in parallel["worker_cls"]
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

    def start(self, policy: Policy, stop: StopCriteria, progress: Progress) -> VllmSampler:
        vllm, source, hardware = self._vllm, self._source, self._hardware
        vllm_format = VllmFormat(stop.stop_ids, source.vocabulary, self._head_size)
        backend: Backend
        if vllm.url:
            # The name is this run's alone, since the folder is emptied.
            out = user_path(self._settings.out).resolve()
            name = f".vllm-{hashlib.blake2b(bytes(out), digest_size=4).hexdigest()}"
            folder = user_path(vllm.folder or out).resolve() / name
            backend = VllmServer(vllm, vllm_format, folder, hardware.mesh.rank)
        else:
            folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="etude-vllm-")))
            backend = LocalVllm(
                vllm, vllm_format, source, hardware, self._adapter, folder / "config", self._untied
            )
            folder /= "adapters"
        tolerance = vllm.tolerance or (0.01 if hardware.dtype == torch.float32 else 0.1)
        sync = WeightSync(
            policy, source, backend, folder, adapter=bool(self._adapter),
            untied=self._untied, tolerance=tolerance, context=self.context,
        )  # fmt: skip
        self.callback(sync.clear)
        self.callback(backend.close)
        staleness = vllm.staleness if vllm.ahead else 0
        stop = replace(stop, context=self.context)
        return VllmSampler(policy, backend, sync, stop, staleness, progress)


def _description(server: Endpoint) -> Any:
    try:
        return server.request("../server_info?config_format=json")
    except EndpointError as error:
        if error.status != 404:
            raise
        raise InputError(
            f"vllm: {server.url} has no routes for weights. Start it with VLLM_SERVER_DEV_MODE=1 "
            "VLLM_NO_USAGE_STATS=1, on a port that only you can reach."
        ) from error
