"""vLLM in the trainer's own processes, on the same devices."""

import copy
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from etude.config.tables.sampling import MAX_KEPT
from etude.engine.load.writing import Weights
from etude.engine.overrides import override
from etude.engine.vllm.backend import Completion, VllmJob, VllmPlan
from etude.errors import InputError, ScoringError, first_line

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the sizes that vLLM has kernels for
SLEEPS_ON = ("cuda",)


def fixed_arguments(plan: VllmPlan) -> dict[str, Any]:
    """The arguments of `LLM` that `vllm.options` may not set."""
    return {
        "model": None,
        "load_format": "dummy",  # the trainer sends the real weights
        "dtype": str(plan.hardware.dtype).removeprefix("torch."),
        "quantization": None,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "max_logprobs": MAX_KEPT,
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": plan.settings.tensor_parallel,
        "pipeline_parallel_size": 1,
        "data_parallel_size": 1,  # the ranks already share out the prompts
        "gpu_memory_utilization": plan.settings.memory,
        "enable_sleep_mode": plan.settings.sleep and plan.hardware.device.type in SLEEPS_ON,
        "enable_lora": bool(plan.adapter),
        "max_lora_rank": min(rank for rank in LORA_RANKS if rank >= plan.adapter),
    }


class LocalVllm:
    shared, first_number = False, 0

    def __init__(self, plan: VllmPlan, folder: Path) -> None:
        os.environ["VLLM_NO_USAGE_STATS"] = os.environ.get("VLLM_NO_USAGE_STATS") or "1"
        import vllm

        source, hardware = plan.source, plan.hardware
        self._plan, self._tensor_parallel = plan, plan.settings.tensor_parallel
        self._mesh = hardware.mesh
        self._adapter: Any = None
        self._made_group = not dist.is_initialized()
        if self._made_group:  # vLLM joins the group that it finds, and this one opens no port
            os.environ.setdefault("RANK", "0")
            os.environ.setdefault("LOCAL_RANK", str(hardware.device.index or 0))
            dist.init_process_group(hardware.backend, store=dist.HashStore(), rank=0, world_size=1)

        config = copy.deepcopy(source.config)
        config.architectures = config.architectures or [type(source.skeleton()).__name__]
        if plan.untied:
            config.get_text_config().tie_word_embeddings = config.tie_word_embeddings = False
        config.save_pretrained(folder)
        source.tokenizer.save_pretrained(folder)
        arguments = fixed_arguments(plan) | {"model": str(folder)}
        self._sleeps, self._asleep = arguments["enable_sleep_mode"], False
        torch.cuda.empty_cache()
        try:
            self._llm = vllm.LLM(**plan.settings.options, **arguments)
        except Exception as error:  # vLLM has many kinds
            if self._made_group and dist.is_initialized():
                dist.destroy_process_group()
            raise InputError(
                "vllm: the engine did not start. If it lacks memory, change vllm.memory or lower "
                f"vllm.options.max_model_len. ({first_line(error)})"
            ) from error

    @contextmanager
    def awake(self) -> Iterator[bool]:
        if woken := self._asleep:
            torch.cuda.empty_cache()  # torch still holds the memory that the update freed
            self._llm.wake_up()
            self._asleep = False
        yield woken
        if self._sleeps:
            self._llm.sleep(level=1)  # level 2 would discard the weights
            self._asleep = True

    def load_weights(self, weights: Weights, tag: str) -> float:
        # The workers are in this process, so the iterator is passed as it is, not serialised.
        self._llm.collective_rpc("reset_weights")
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        self._reset_prefix_cache()
        return 1.0

    def load_adapter(self, folder: Path, tag: str) -> None:
        from vllm.lora.request import LoRARequest

        # Under an id that it has seen, vLLM would go on with the old weights.
        last = self._adapter.lora_int_id if self._adapter else 0
        if last:
            self._llm.llm_engine.remove_lora(last)
        self._adapter = LoRARequest(tag, last + 1, str(folder))
        self._reset_prefix_cache()

    def _reset_prefix_cache(self) -> None:
        if not self._llm.reset_prefix_cache():
            raise ScoringError("vllm: the prefix cache, with the old weights' work, was not reset.")

    def _run(self, requests: Sequence[tuple[Sequence[int], dict[str, Any]]]) -> Any:
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": [*ids]} for ids, _ in requests]
        parameters = [SamplingParams(**given, detokenize=False) for _, given in requests]
        return self._llm.generate(prompts, parameters, use_tqdm=False, lora_request=self._adapter)

    def score(self, ids: Sequence[int]) -> list[float]:
        [reply] = self._run([(ids, {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 0})])
        pairs = zip(ids[1:], reply.prompt_logprobs[1:], strict=True)
        return [entry[token].logprob for token, entry in pairs]

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Under tensor parallelism, a rank that is done goes on running the others' jobs."""
        try:
            yield
        finally:
            none: Sequence[VllmJob] = ()
            while self._tensor_parallel > 1 and any(everyone := self._mesh.gather(none)):
                self._generate(everyone)

    def start(self, jobs: Sequence[VllmJob]) -> list[Future[Completion]]:
        """The futures are done on return, as the engine has no thread of its own."""
        if not jobs:
            return []
        replies = self._generate(self._mesh.gather(jobs) if self._tensor_parallel > 1 else [jobs])
        futures: list[Future[Completion]] = [Future() for _ in jobs]
        for job, future, reply in zip(jobs, futures, replies, strict=False):
            [output] = reply.outputs
            tops = ({n: entry.logprob for n, entry in top.items()} for top in output.logprobs)
            future.set_result(self._plan.completion(job, output.token_ids, tops))
        return futures

    def _generate(self, everyone: Sequence[Sequence[VllmJob]]) -> Any:
        """Run the jobs of all ranks that share the engine. This rank's replies come first."""
        place = self._mesh.rank % self._tensor_parallel
        shares = everyone[self._mesh.rank % len(everyone) - place :][: self._tensor_parallel]
        requests = [(job.prompt, self._plan.sampling_params(job)) for one in shares for job in one]
        return self._run(requests)[sum(map(len, shares[:place])) :] if requests else []

    def close(self) -> None:
        destroy = dist.destroy_process_group

        def spare_trainers_group(group: Any = None) -> None:
            if group is not None or self._made_group:
                destroy(group)

        if self._asleep:  # memory cannot be freed while it is unmapped
            self._llm.wake_up()
        with override(dist, "destroy_process_group", spare_trainers_group):
            self._llm.llm_engine.engine_core.shutdown()
        del self._llm
