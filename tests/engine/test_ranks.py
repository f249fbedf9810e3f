"""OPD on two gloo ranks, with student and teacher under FSDP2, against one rank."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from etude.engine import ranks
from etude.engine.policy import layers_of
from etude.metrics import Metrics

import oracle
import tiny

# The groups that each rank has. Micro-batch counts differ, and then one rank has no work.
SHARES = [([0, 1], [2]), ([0, 1, 2], [])]


def make_loop(out):
    return tiny.loop("opd", out, **{"optim.token_budget": 20, "sample.importance_cap": 0})


def update(loop, numbers):
    groups = [group for n, group in enumerate(tiny.groups()) if n in numbers]
    loop.run.metrics = Metrics()
    gradients = oracle.method_gradients(loop, loop.method.credit(groups))
    return gradients, Metrics.merged(ranks.gather(loop.run.metrics)).values()


def run_rank(rank, folder):
    loop = make_loop(folder / f"run{rank}")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for model in (loop.run.policy, loop.run.teacher.model):
        ranks.shard(model.root, layers_of(model.module), torch.device("cpu"))
    loop.optimizer = type(loop.optimizer)(
        loop.run.policy, loop.run.settings.optim, (), loop.run.frozen
    )
    results = []
    for share in SHARES:
        gradients, metrics = update(loop, share[rank])
        for model in (loop.run.policy, loop.run.teacher.model):
            assert all(2 * p.to_local().numel() == p.numel() for p in model.module.parameters())
        results.append(({name: g.full_tensor() for name, g in gradients.items()}, metrics))
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_sharded_ranks_give_one_ranks_gradient(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(tiny.__file__).parent), prepend=":")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    processes = [subprocess.Popen([sys.executable, __file__, str(n), tmp_path]) for n in range(2)]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    expected, expected_metrics = update(make_loop(tmp_path / "one"), [0, 1, 2])
    for rank in range(2):
        for gradients, metrics in torch.load(tmp_path / f"{rank}.pt"):
            assert oracle.gradient_error(gradients, expected) < 1e-5
            assert metrics == pytest.approx(expected_metrics, rel=1e-5)


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
