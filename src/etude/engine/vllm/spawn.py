"""`vllm.gpus`: servers on this machine, which begin and end with the run."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import torch

from etude.engine.vllm.backend import VllmPlan
from etude.errors import EndpointError, InputError, os_explained
from etude.remote.endpoint import Endpoint
from etude.system.signals import abandonable

EXTENSION = str(Path(__file__).with_name("extension"))  # for a server's PYTHONPATH
_SPARSE: dict[str, Any] = {
    "weight_transfer_config": {"backend": "sparse_disk"},
    "worker_extension_cls": "etude_sparse_disk.Extension",
}
# Runs its arguments, and ends their process group once its input has a line or is closed. The
# system closes that pipe however the trainer dies.
_GUARDED = """exec 3<&0
(trap '' HUP INT TERM USR1; read -r _ <&3; kill -TERM 0; sleep 10; kill -KILL 0) &
exec "$@" </dev/null 3<&-"""
_OF_THE_JOB = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "GROUP_", "TORCHELASTIC_")


def command() -> str | None:
    """It may be in another environment than etude's."""
    return shutil.which("vllm") or shutil.which("vllm", path=Path(sys.executable).parent)


def check_gpus(plan: VllmPlan) -> None:
    """The ranks take this machine's first GPUs, and must leave the last to the servers."""
    gpus, ranks = plan.settings.gpus, plan.hardware.mesh.processes
    if int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) < ranks:
        raise InputError("vllm.gpus is for a job on one machine. Name servers with vllm.url.")
    if not (plan.on_cpu or plan.hardware.memory) and ranks + gpus > len(_visible()):
        raise InputError(
            f"vllm.gpus={gpus} and --nproc {ranks} need {ranks + gpus} GPUs, and this machine has "
            f"{len(_visible())}. Lower one of them."
        )


def _visible() -> list[str]:
    count = torch.cuda.device_count()
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    return given.split(",")[:count] if given else [*map(str, range(count))]


def servers(plan: VllmPlan, folder: Path, logs: Path, cleanup: ExitStack) -> list[str]:
    """Their urls, once all are up. They read a model with no weights from `folder`."""
    gpus, degree = plan.settings.gpus, plan.settings.tensor_parallel
    variables = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {k: v for k, v in os.environ.items() if not k.startswith(_OF_THE_JOB)}
    variables |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    variables["VLLM_NO_USAGE_STATS"] = variables.get("VLLM_NO_USAGE_STATS") or "1"
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, (EXTENSION, os.getenv("PYTHONPATH"))))
    with ExitStack() as probes:  # which are open together, so that the ports differ
        free = (socket.create_server(("127.0.0.1", 0)) for _ in range(gpus // degree))
        ports = [probes.enter_context(probe).getsockname()[1] for probe in free]
    sparse = plan.hardware.dtype != torch.float32 and degree == 1 and not plan.adapter
    started = {}
    with os_explained(f"vllm.gpus: cannot start a server with {folder} and {logs}"):
        logs.mkdir(parents=True, exist_ok=True)
        arguments = (_SPARSE if sparse else {}) | plan.engine_arguments(folder)
        words = ["sh", "-c", _GUARDED, "sh", str(command()), "serve", arguments.pop("model")]
        for number, port in enumerate(ports):
            own = ",".join(_visible()[-gpus:][number * degree :][:degree])
            with (log := logs / f".vllm{number}.log").open("wb") as file:
                process = subprocess.Popen(
                    [*words, *_flags(arguments | {"port": port})],
                    stdin=subprocess.PIPE,
                    stdout=file,
                    stderr=file,
                    env=variables | {"CUDA_VISIBLE_DEVICES": own},
                    start_new_session=True,  # Ctrl-C is for the trainer, which finishes its step
                )
            cleanup.callback(_end, process)
            started[f"http://127.0.0.1:{port}"] = process, log
    for url, (process, log) in started.items():
        with closing(Endpoint("vllm", plan.settings.of(url, retries=0))) as server:
            _wait_until_up(server, process, log)
            readable = {"overrides": {"load_config": {"load_format": "auto"}}}
            server.request("../collective_rpc", {"method": "update_config", "kwargs": readable})
    return [*started]


def _flags(arguments: Mapping[str, Any]) -> Iterator[str]:
    for key, value in arguments.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        elif isinstance(value, list):
            yield from (f"--{name}", *map(str, value))
        elif value is not None:
            yield f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(subprocess.TimeoutExpired):
        process.communicate(b"\n", timeout=15)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _wait_until_up(server: Endpoint, process: "subprocess.Popen[bytes]", log: Path) -> None:
    with abandonable():
        while process.poll() is None:
            with suppress(EndpointError):
                server.request("../health", None, bytes)
                return
            time.sleep(0.25)
    errors = [line for line in log.read_text(errors="replace").splitlines() if "rror: " in line]
    raise InputError(f"vllm.gpus: a server did not start. See {log}.\n{''.join(errors[:1]):.500}")
