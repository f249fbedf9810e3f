"""Refuse what vLLM cannot serve before any weights load, and then start the sampler."""

import hashlib
import importlib.util
import json
import tempfile
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from etude.config.section import as_list
from etude.config.tables.top import Settings
from etude.config.unused import no_effect
from etude.engine.decode.params import StopCriteria
from etude.engine.device.hardware import Hardware
from etude.engine.device.memory import ModelSize
from etude.engine.load.policy import Policy
from etude.engine.load.source import Source
from etude.engine.model.routing import routers_of
from etude.engine.parallel.sharding import layers_of
from etude.engine.vllm import spawn
from etude.engine.vllm.backend import LORA_RANKS, MAX_PADDING, Backend, VllmPlan, candidates
from etude.engine.vllm.fleet import Fleet
from etude.engine.vllm.local import SLEEPS_ON, LocalVllm, local_arguments
from etude.engine.vllm.sampler import Progress, VllmSampler
from etude.engine.vllm.server import expecting_vllm
from etude.engine.vllm.sync import WeightSync
from etude.errors import EndpointError, InputError, did_you_mean
from etude.remote.endpoint import Endpoint, at_the_start
from etude.system.files import user_path
from etude.system.threads import map_on_threads

_TEMPERATURES = 0.01, 2.0  # vLLM raises a lower one unasked, and refuses a higher one
_READ_SAFETENSORS = "auto", "hf", "safetensors"  # a server reloads as it first loaded
_SMALLER_CACHE = "sliding_window", "attention_chunk_size", "kv_lora_rank"  # in a model's config
_UNCHECKED = "the flags of a server at vllm.url were not checked."
_NOT_INSTALLED = (
    "sample.engine is 'vllm', but vLLM is not installed. In a clone of etude, run "
    "`pip install '.[vllm]'`, or name a server with vllm.url. For vllm.gpus, it is enough that "
    "`vllm` is on the PATH."
)


class VllmSetup(ExitStack):
    """Checks the settings, and later starts the sampler. Leaving the context stops vLLM."""

    def __init__(
        self, settings: Settings, source: Source, hardware: Hardware, starts: bool
    ) -> None:
        """`starts` is false for a run that is only planned, which needs no vLLM and no server."""
        super().__init__()
        self.warnings: list[str] = []
        self._settings, vllm = settings, settings.vllm
        # vLLM adds an adapter's term to an output that it has rounded, so in bf16 it may vanish.
        merges = hardware.dtype != torch.float32 if vllm.merge_lora is None else vllm.merge_lora
        adapter = 0 if merges else settings.lora.rank
        plan = VllmPlan(
            vllm,
            source,
            hardware,
            adapter,
            hardware.device.type == "cpu",
            _suits_masks(settings),
            _routed_layers(source) if settings.moe.replay else (),
            (settings.data.images and settings.data.images.options) or {},
        )
        _check_sampling(plan, settings)
        if not (vllm.url or (spawn.command() if vllm.gpus else importlib.util.find_spec("vllm"))):
            if starts:
                raise InputError(_NOT_INSTALLED)
            self.warnings.append(_NOT_INSTALLED)
        if not vllm.url:
            plan = _for_own_engines(plan)
        elif hardware.memory:
            self.warnings.append(f"This plans for another machine, so {_UNCHECKED}")
        else:
            plan = self._for_servers(plan, starts)
        self._plan, self.context = plan, plan.context
        self.sleeps = not vllm.served and local_arguments(plan)["enable_sleep_mode"]
        self.parts: dict[str, int] = {}  # bytes of the trainer's device
        if not vllm.served:
            share = int(vllm.memory * hardware.total_memory())
            weights = min(share, _check_memory(plan, share))
            self.parts = {"vLLM's weights": weights, "vLLM's cache": share - weights}

    def _for_servers(self, plan: VllmPlan, starts: bool) -> VllmPlan:
        """Check how the servers that are up were started, and fit the plan to them."""

        def ask(url: str) -> _Served | EndpointError:
            # A server that is up answers at once.
            quick = plan.settings.of(url, timeout=min(plan.settings.timeout, 60))
            try:
                with closing(Endpoint("vllm", quick)) as server:
                    return _Served(server)
            except EndpointError as error:
                if error.status == 404:  # it is up, and will not do
                    raise InputError(str(error)) from error
                return error

        urls = as_list(plan.settings.url)
        answers = map_on_threads(ask, urls, len(urls))
        servers = [answer for answer in answers if isinstance(answer, _Served)]
        errors = [str(answer) for answer in answers if isinstance(answer, EndpointError)]
        if starts and not servers:
            raise InputError("\n".join(errors))
        self.warnings += [f"{error} So {_UNCHECKED}" for error in errors]
        fitted: dict[str, Any] = {
            # An adapter is known only to the process that answered, so replicas get merged weights.
            "adapter": plan.adapter * all(server.single for server in servers),
            "on_cpu": any(server.on_cpu for server in servers),
            "masks": plan.masks and all(server.masks for server in servers),
            "max_model_len": min((server.length for server in servers), default=None),
        }
        plan = replace(plan, **plan.hardware.mesh.broadcast(fitted))  # ranks may reach others
        with at_the_start():
            for server in servers:
                server.check(plan, self._settings)
        return plan

    def start(self, policy: Policy, stop: StopCriteria, progress: Progress) -> VllmSampler:
        plan, vllm = replace(self._plan, stop_ids=stop.stop_ids), self._plan.settings
        backend: Backend
        if vllm.served:
            # The name is this run's alone, since the folder is emptied.
            out, mesh = user_path(self._settings.out).resolve(), plan.hardware.mesh
            name = f".vllm-{hashlib.blake2b(bytes(out), digest_size=4).hexdigest()}"
            folder, urls = user_path(vllm.folder or out).resolve() / name, as_list(vllm.url)
            with mesh.together():
                if vllm.gpus and not mesh.rank:
                    urls = self.enter_context(spawn.servers(plan, out))
            backend = Fleet(plan, mesh.broadcast(urls), folder, partial(self._vet, plan))
        else:
            folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="etude-vllm-")))
            backend = LocalVllm(plan, folder / "config")
            folder /= "adapters"
        sync = WeightSync(policy, plan, backend, folder)
        self.callback(sync.clear)
        self.callback(backend.close)
        stop = replace(stop, context=self.context)
        return VllmSampler(policy, plan, backend, sync, stop, progress)

    def _vet(self, plan: VllmPlan, server: Endpoint) -> None:
        """One that comes back may have been started otherwise."""
        if plan.settings.url:
            _Served(server).check(plan, self._settings)


def _suits_masks(settings: Settings) -> bool:
    """An engine returns a mask for every token or for none, so no draw may be from all ids."""
    sample, validation = (x.top_k > 0 or x.top_p < 1 for x in (settings.sample, settings.eval))
    return sample and (validation or not (settings.data.validates and settings.eval.temperature))


def _routed_layers(source: Source) -> list[int]:
    """vLLM reports a route for every layer, also for one that has no experts."""
    routers = {*routers_of(skeleton := source.skeleton())}
    layers = enumerate(layers_of(skeleton.get_decoder()))
    return [number for number, layer in layers if not routers.isdisjoint(layer.modules())]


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


def _for_own_engines(plan: VllmPlan) -> VllmPlan:
    """Check the settings of the engines that etude starts, and fit the plan to them."""
    vllm, processes = plan.settings, plan.hardware.mesh.processes
    if vllm.gpus:
        spawn.check_gpus(plan)
    elif processes % vllm.tensor_parallel:
        raise InputError(
            f"vllm.tensor_parallel={vllm.tensor_parallel} must divide the number of processes, "
            f"{processes}. Start more with --nproc."
        )
    if "sleep" in vllm.model_fields_set and plan.hardware.device.type not in SLEEPS_ON:
        raise no_effect("vllm.sleep", "it needs a GPU")
    more = spawn.SERVER_ARGUMENTS if vllm.gpus else local_arguments(plan)
    for key in vllm.options.keys() & {*plan.fixed_arguments(), *more}:
        raise InputError(f"vllm.options.{key} is set by etude. Remove it.")
    if vllm.options and not vllm.gpus and importlib.util.find_spec("vllm"):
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
    # Masks need vLLM's newer model runner, which a build for CPUs may lack.
    masks = vllm.options.get("return_sampling_mask", plan.masks and not plan.on_cpu)
    return replace(plan, max_model_len=length, masks=masks)


class _Served:
    """How a server was started."""

    def __init__(self, server: Endpoint) -> None:
        self._server, cards = server, server.request("models")
        try:
            self._described = server.request("../server_info?config_format=json")
        except EndpointError as error:
            if error.status != 404:
                raise
            raise EndpointError(
                f"vllm: {server.url} has no routes for weights. Start it with "
                "VLLM_SERVER_DEV_MODE=1 VLLM_NO_USAGE_STATS=1, on a port that only you can reach.",
                error.status,
            ) from error
        self._generates = True
        try:
            server.request("../inference/v1/generate", {})
        except EndpointError as error:  # an empty request is invalid only where the route is on
            self._generates = error.status not in (403, 404)
        with expecting_vllm(server):
            [card, *_] = (card for card in cards["data"] if not card.get("parent"))  # no adapter
            config = self._described["vllm_config"]
            parallel = config["parallel_config"]
            self.length, self.on_cpu = int(card["max_model_len"]), "CPU" in parallel["worker_cls"]
            self.single = (
                parallel["data_parallel_size"] == parallel.get("_api_process_count", 1) == 1
            )
            self.masks = bool(config["model_config"]["return_sampling_mask"])

    def check(self, plan: VllmPlan, settings: Settings) -> None:
        with expecting_vllm(self._server):
            flags = [need for need, met in self._needs(plan, settings).items() if not met]
        if flags:
            raise EndpointError(
                f"vllm: start {self._server.url} again with {', and '.join(flags)}."
            )

    def _needs(self, plan: VllmPlan, settings: Settings) -> dict[str, Any]:
        config, sample = self._described["vllm_config"], settings.sample
        model, lora = config["model_config"], config["lora_config"] or {}
        dtype, rank = (plan.fixed_arguments()[name] for name in ("dtype", "max_lora_rank"))
        count = 0 if plan.masks else candidates(sample.top_k, sample.top_p, plan.source.vocabulary)
        masks = "no --return-sampling-mask, which needs top-p or top-k in [sample] and [eval]"
        needs = {
            "--enable-scale-out": self._generates,
            "--logprobs-mode processed_logprobs": model["logprobs_mode"] == "processed_logprobs",
            "--generation-config vllm": model["generation_config"] == "vllm",
            f"--dtype {dtype}, the run's precision": model["dtype"].endswith(f".{dtype}"),
            "no quantization": not model["quantization"],
            "--load-format auto": config["load_config"]["load_format"] in _READ_SAFETENSORS,
            f"--max-logprobs {count}, for top-p or top-k": not 0 <= model["max_logprobs"] < count,
            f"--max-model-len {plan.context}": self.length >= (plan.context or 0),
            "--return-sampling-mask" if plan.masks else f"{masks}, on every server": (
                self.masks == plan.masks
            ),
        }
        if plan.routed:
            routes = config["aux_output_config"]["enable_return_routed_experts"]
            needs["--enable-return-routed-experts, for moe.replay"] = routes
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
            flags = (
                f"--enable-lora --max-lora-rank {rank}, and one replica (or set vllm.merge_lora)"
            )
            needs[flags] = lora.get("max_lora_rank", 0) >= plan.adapter and self.single
            variable = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
            needs[f"{variable}=1"] = self._described["vllm_env"].get(variable)
        return needs
