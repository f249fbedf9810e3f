"""Refuse what vLLM cannot serve before any weights load, and then start the sampler."""

import hashlib
import importlib.util
import json
import tempfile
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from etude.config.tables.top import Settings
from etude.config.unused import no_effect
from etude.engine.decode.params import StopCriteria
from etude.engine.device.hardware import Hardware
from etude.engine.device.memory import ModelSize
from etude.engine.load.policy import Policy
from etude.engine.load.source import Source
from etude.engine.vllm.backend import MAX_PADDING, Backend, VllmPlan, candidates
from etude.engine.vllm.local import LORA_RANKS, SLEEPS_ON, LocalVllm, fixed_arguments
from etude.engine.vllm.sampler import Progress, VllmSampler
from etude.engine.vllm.server import VllmServer, base_model, expecting_vllm
from etude.engine.vllm.sync import WeightSync
from etude.errors import EndpointError, InputError, did_you_mean
from etude.remote.endpoint import Endpoint
from etude.system.files import user_path

_TEMPERATURES = 0.01, 2.0  # vLLM raises a lower one unasked, and refuses a higher one
_READ_SAFETENSORS = "auto", "hf", "safetensors"  # a server reloads as it first loaded
_SMALLER_CACHE = "sliding_window", "attention_chunk_size", "kv_lora_rank"  # in a model's config
_UNCHECKED = "the flags of the server at vllm.url were not checked."
_NOT_INSTALLED = (
    "sample.engine is 'vllm', but vLLM is not installed. In a clone of etude, run "
    "`pip install '.[vllm]'`, or name a server with vllm.url."
)


class VllmSetup(ExitStack):
    """Checks the settings, and later starts the sampler. Leaving the context stops vLLM."""

    def __init__(
        self, settings: Settings, source: Source, hardware: Hardware, starts: bool
    ) -> None:
        """`starts` is false for a run that is only planned, which needs no vLLM and no server."""
        super().__init__()
        self.warnings: list[str] = []
        self._out, vllm = settings.out, settings.vllm
        # vLLM adds an adapter's term to an output that it has rounded, so in bf16 it may vanish.
        merges = hardware.dtype != torch.float32 if vllm.merge_lora is None else vllm.merge_lora
        adapter = 0 if merges else settings.lora.rank
        plan = VllmPlan(vllm, source, hardware, adapter, hardware.device.type == "cpu")
        _check_sampling(plan, settings)
        if not (vllm.url or importlib.util.find_spec("vllm")):
            if starts:
                raise InputError(_NOT_INSTALLED)
            self.warnings.append(_NOT_INSTALLED)
        if not vllm.url:
            plan = _for_local(plan)
        elif hardware.memory:
            self.warnings.append(f"This plans for another machine, so {_UNCHECKED}")
        else:
            try:
                plan = _for_server(plan, settings)
            except EndpointError as error:
                if starts:
                    raise InputError(str(error)) from error
                self.warnings.append(f"{error} So {_UNCHECKED}")
        self._plan, self.context = plan, plan.context
        self.sleeps = not vllm.url and fixed_arguments(plan)["enable_sleep_mode"]
        self.parts: dict[str, int] = {}  # bytes of the trainer's device
        if not vllm.url:
            share = int(vllm.memory * hardware.total_memory())
            weights = min(share, _check_memory(plan, share))
            self.parts = {"vLLM's weights": weights, "vLLM's cache": share - weights}

    def start(self, policy: Policy, stop: StopCriteria, progress: Progress) -> VllmSampler:
        plan, vllm = replace(self._plan, stop_ids=stop.stop_ids), self._plan.settings
        backend: Backend
        if vllm.url:
            # The name is this run's alone, since the folder is emptied.
            out = user_path(self._out).resolve()
            name = f".vllm-{hashlib.blake2b(bytes(out), digest_size=4).hexdigest()}"
            folder = user_path(vllm.folder or out).resolve() / name
            backend = VllmServer(plan, folder)
        else:
            folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="etude-vllm-")))
            backend = LocalVllm(plan, folder / "config")
            folder /= "adapters"
        sync = WeightSync(policy, plan, backend, folder)
        self.callback(sync.clear)
        self.callback(backend.close)
        stop = replace(stop, context=self.context)
        return VllmSampler(policy, backend, sync, stop, progress)


def _check_sampling(plan: VllmPlan, settings: Settings) -> None:
    lowest, highest = _TEMPERATURES
    for table in ("sample", "eval"):
        value = getattr(settings, table).temperature
        if value and not lowest <= value <= highest:
            raise InputError(f"{table}.temperature: vLLM takes {lowest} to {highest:g}.")
    if len(plan.padding) > MAX_PADDING:
        raise InputError(
            f"sample.engine: the model's head has {len(plan.padding):,} rows that are no token, "
            f"and vLLM can rule out only {MAX_PADDING:,}. Use sample.engine=builtin."
        )
    if plan.adapter > LORA_RANKS[-1]:
        raise InputError(f"vLLM's adapters end at rank {LORA_RANKS[-1]}. Set vllm.merge_lora.")


def _check_memory(plan: VllmPlan, share: int) -> int:
    """The bytes of its weights. It starts only with room for a sequence of its full length too."""
    vllm, size = plan.settings, ModelSize.of(plan.source.skeleton())
    config, each = plan.source.config.get_text_config(), plan.hardware.dtype.itemsize
    weights = each * size.parameters / vllm.tensor_parallel
    weights -= vllm.options.get("cpu_offload_gb", 0) * 2**30
    # A cache that may be smaller than a plain one is left for vLLM to judge.
    smaller = any(getattr(config, name, None) for name in _SMALLER_CACHE)
    smaller |= any(key.startswith("kv_cache") for key in vllm.options)
    cache = 0 if smaller else each * size.cached * (plan.context or 0) / vllm.tensor_parallel
    if weights + cache > share and plan.hardware.device.type == "cuda":
        raise InputError(
            f"vllm.memory={vllm.memory:g} gives vLLM {share / 1e9:.1f} GB of each GPU, but its "
            f"weights take {weights / 1e9:.1f} GB, and one sequence at least {cache / 1e9:.1f} GB "
            "more. Raise vllm.memory or vllm.tensor_parallel, lower vllm.options.max_model_len, "
            "or name a server with vllm.url."
        )
    return max(0, int(weights))


def _for_local(plan: VllmPlan) -> VllmPlan:
    """Check the settings of an engine in these processes, and fit the plan to it."""
    vllm, processes = plan.settings, plan.hardware.mesh.processes
    if processes % vllm.tensor_parallel:
        raise InputError(
            f"vllm.tensor_parallel={vllm.tensor_parallel} must divide the number of processes, "
            f"{processes}. Start more with --nproc."
        )
    if "sleep" in vllm.model_fields_set and plan.hardware.device.type not in SLEEPS_ON:
        raise no_effect("vllm.sleep", "it needs a GPU")
    for key in vllm.options.keys() & fixed_arguments(plan).keys():
        raise InputError(f"vllm.options.{key} is set by etude. Remove it.")
    if vllm.options and importlib.util.find_spec("vllm"):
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
    return replace(plan, max_model_len=length)


def _for_server(plan: VllmPlan, settings: Settings) -> VllmPlan:
    """Check how the server was started, and fit the plan to it."""
    # A server that is up answers these at once.
    quick = plan.settings.model_copy(update={"timeout": min(plan.settings.timeout, 60)})
    with closing(Endpoint("vllm", quick)) as server:
        card, described = base_model(server), _description(server)
    with expecting_vllm(server):
        length = int(card["max_model_len"])
        parallel = described["vllm_config"]["parallel_config"]
        plan = replace(plan, on_cpu="CPU" in parallel["worker_cls"], max_model_len=length)
        # An adapter is known only to the process that answered, so replicas get merged weights.
        if max(parallel["data_parallel_size"], parallel.get("_api_process_count", 1)) > 1:
            plan = replace(plan, adapter=0)
        flags = _missing_flags(plan, settings, described)
    if flags:
        raise InputError(f"vllm: start {server.url} again with {', and '.join(flags)}.")
    return plan


def _missing_flags(plan: VllmPlan, settings: Settings, described: Any) -> list[str]:
    config = described["vllm_config"]
    model, lora = config["model_config"], config["lora_config"] or {}
    dtype, rank = (fixed_arguments(plan)[name] for name in ("dtype", "max_lora_rank"))
    count = candidates(settings.sample.top_k, settings.sample.top_p, plan.source.vocabulary)
    needs = {
        "--logprobs-mode processed_logprobs": model["logprobs_mode"] == "processed_logprobs",
        "--generation-config vllm": model["generation_config"] == "vllm",
        f"--dtype {dtype}, the run's precision": model["dtype"].endswith(f".{dtype}"),
        "no quantization": not model["quantization"],
        "--load-format auto": config["load_config"]["load_format"] in _READ_SAFETENSORS,
        f"--max-logprobs {count}, for top-p or top-k": not 0 <= model["max_logprobs"] < count,
    }
    for kind in ("external", "hybrid"):
        flag = f"no --data-parallel-{kind}-lb, under which weights reach only some replicas"
        needs[flag] = not config["parallel_config"].get(f"data_parallel_{kind}_lb")
    overrides: dict[str, Any] = {"tie_word_embeddings": False} if plan.untied else {}
    if rope := plan.source.yarn.get("rope_parameters"):
        nested = plan.source.config.get_text_config() is not plan.source.config
        stretch = {"rope_parameters": rope}
        overrides |= {"text_config": stretch} if nested else stretch
    given = model["hf_overrides"] or {}
    needs[f"--hf-overrides '{json.dumps(overrides)}'"] = overrides.items() <= given.items()
    if plan.adapter:
        flags = f"--enable-lora --max-lora-rank {rank} (or set vllm.merge_lora)"
        needs[flags] = lora.get("max_lora_rank", 0) >= plan.adapter
        variable = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
        needs[f"{variable}=1"] = described["vllm_env"].get(variable)
    return [need for need, met in needs.items() if not met]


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
