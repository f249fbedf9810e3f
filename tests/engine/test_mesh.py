"""The mesh's axes on four gloo ranks. This file is also each rank's program."""

import sys

import pytest
import torch
import torch.distributed as dist

from etude.engine.mesh import SOLO, Mesh
from etude.errors import InputError

import launching


def test_a_planned_mesh_has_its_shape_and_talks_to_no_one():
    mesh = Mesh(replicate=2, shard=4, context=2)
    assert (mesh.processes, mesh.split.processes, mesh.size, mesh.rank) == (8, 2, 1, 0)
    assert mesh.split.concat([1, 2]) == SOLO.share([1, 2]) == [1, 2]
    assert Mesh.world() is SOLO


@pytest.mark.slow
def test_collectives_keep_to_their_axes(tmp_path):
    launching.start(__file__, 4, tmp_path)


def check_axes(rank):
    mesh = Mesh(shard=4, context=2, group=dist.group.WORLD)
    assert mesh.gather(rank) == [0, 1, 2, 3]
    assert mesh.split.gather(rank) == [[0, 1], [2, 3]][rank // 2]
    assert mesh.split.broadcast(rank, 1) == [1, 3][rank // 2]
    large = torch.arange(3 << 18).view(3, -1) * rank
    sent = {"rows": large[1:], "columns": large.T.bfloat16(), "small": large[0, :5]}
    first = mesh.broadcast(sent, 1)
    large = torch.arange(3 << 18).view(3, -1)
    expected = {"rows": large[1:], "columns": large.T.bfloat16(), "small": large[0, :5]}
    torch.testing.assert_close(first, expected, rtol=0, atol=0)
    assert rank == 1 or first["small"].untyped_storage().nbytes() == 40
    assert mesh.part(1).gather(rank) == [rank]
    peers = mesh.part(2, stride=2)
    assert peers.gather(rank) == [[0, 2], [1, 3]][rank % 2]
    peers.all_reduce(total := torch.tensor(rank))
    assert total == [2, 4][rank % 2]

    assert peers.share("abc") == [["a", "c"], ["b"]][rank // 2]
    costs = [[9, 7, 1], [2]][peers.rank]
    assert peers.rebalanced(costs, order=int, cost=int) == [[1, 9], [2, 7]][peers.rank]

    def fail_on_the_last_rank():
        with peers.together():
            if rank == 3:
                raise InputError("a bad row")

    if rank % 2:
        with pytest.raises(InputError, match="a bad row"):
            fail_on_the_last_rank()
    else:
        fail_on_the_last_rank()


if __name__ == "__main__":
    rank, size = map(int, sys.argv[1:3])
    dist.init_process_group("gloo", f"file://{sys.argv[3]}/store", rank=rank, world_size=size)
    check_axes(rank)
    dist.barrier()
    dist.destroy_process_group()
