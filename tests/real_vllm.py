"""Servers of vLLM itself on loopback, from the environment that scripts/setup-vllm makes.

with real_vllm.serve(tiny.save(folder, real_vllm.model()), count=2) as (first, second):
    ...  # first.url
    first.kill()
    first.start().wait()  # at the same url, with the folder's weights

A server has its head untied, as syncs on a CPU need, so a tied model's answers are garbage until
the first sync. For one that gets none, such as a teacher, pass `hf_overrides=None`.
"""

import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx2
import pytest
import torch
from safetensors.torch import load_file

from etude.engine.vllm.spawn import EXTENSION

import tiny

FOLDER = Path(os.environ.get("ETUDE_TEST_VLLM") or Path(__file__).parents[1] / ".venv-vllm")
PYTHON = FOLDER.absolute() / "bin" / "python"
needed = pytest.mark.skipif(not PYTHON.exists(), reason="needs vLLM: run scripts/setup-vllm")

VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": f"{EXTENSION}:{Path(__file__).with_name('vllm_worker')}",
    # A start is mostly imports, so it has few processes and may cache their bytecode.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "PYTHONDONTWRITEBYTECODE": "",
    "VLLM_CACHE_ROOT": str(FOLDER.absolute() / "cache"),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
FLAGS = {
    "dtype": "float32",
    "logprobs_mode": "processed_logprobs",
    "generation_config": "vllm",
    "max_logprobs": 512,
    "max_model_len": 256,
    "max_num_seqs": 16,
    "kv_cache_memory_bytes": 50_000_000,
    "gpu_memory_utilization": 0.1,
    "enforce_eager": True,
    "enable_scale_out": True,
    "hf_overrides": '{"tie_word_embeddings": false}',
}
# Flags for syncs of only the changed weights, and for `Server.differing`.
SPARSE = {
    "weight_transfer_config": '{"backend": "sparse_disk"}',
    "worker_extension_cls": "read_back.Extension",
}
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


def model(kind="qwen3"):
    """With a tied, padded head, and attention heads of a size that vLLM has kernels for."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "vocab_size": 320}
    return tiny.model(kind, tie_word_embeddings=True, initializer_range=0.1, **sizes)


class Server:
    """`flags` are vLLM's, beyond `FLAGS`. One that is None is left out."""

    def __init__(self, model, log, **flags):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", log
        self._command = [PYTHON, "-m", "vllm.entrypoints.openai.api_server"]
        for key, value in (FLAGS | flags | {"model": model, "port": port}).items():
            if value is not None:
                self._command.append(
                    f"--{key.replace('_', '-')}" + f"={value}" * (value is not True)
                )
        self._command.append("--host=127.0.0.1")

    def start(self):
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                self._command,
                env=os.environ | VARIABLES,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self

    def wait(self, seconds=600):
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx2.TransportError):
                httpx2.get(f"{self.url}/health")
                return self
            time.sleep(0.25)
        lines = self.log.read_text().splitlines()
        errors = [line for line in lines if "Error" in line]  # the cause may be a worker's, far up
        raise RuntimeError("\n".join(["vLLM did not start:", *errors, "...", *lines[-20:]]))

    def differing(self, weights):
        """How many of its weights differ from these, of a tied model, and how many it has."""
        with tempfile.TemporaryDirectory() as folder:
            call = {"method": "write_held_weights", "args": [folder]}
            httpx2.post(f"{self.url}/collective_rpc", json=call, timeout=600).raise_for_status()
            shards = [load_file(file) for file in sorted(Path(folder).iterdir())]
        weights = weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}
        differing = total = 0
        for rank, shard in enumerate(shards):
            for name, held in shard.items():
                layer = name.split(".")[-2]
                parts = [weights[name.replace(layer, part)] for part in _FUSED.get(layer, [layer])]
                if held.ndim == 2:
                    axis = int(layer in ("o_proj", "down_proj"))
                    parts = [part.chunk(len(shards), axis)[rank] for part in parts]
                differing += int((held.float() != torch.cat(parts).float()).sum())
                total += held.numel()
        return differing, total

    def kill(self):
        """End it and its workers at once, as a lost machine would."""
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._process = None


@contextmanager
def serve(model, count=1, **flags):
    """Servers of the model in that folder, which start side by side."""
    if not PYTHON.exists():
        pytest.skip(needed.kwargs["reason"])
    with ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vllm-logs-")))
        servers = [Server(model, logs / f"{n}.log", **flags) for n in range(count)]
        for server in servers:
            stack.callback(server.start().kill)
        yield [server.wait() for server in servers]
