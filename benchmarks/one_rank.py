"""Let one process stand for the first rank of a job, under torch's fake process group.

The other ranks are taken to do just what this one does, on episodes of the same lengths.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard import _fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.testing._internal.distributed.fake_pg import FakeStore

from etude.engine import mesh
from etude.engine.mesh import SOLO, Mesh
from etude.engine.overrides import applied
from etude.trainer import step


@contextmanager
def first_rank_of(processes):
    """Yields the mesh of a job whose collectives send nothing."""
    if processes == 1:
        yield SOLO
        return
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=processes)
    try:
        with applied([*_objects(), *_fsdp_on_meta()]):
            yield Mesh.world()
    finally:
        mesh._part.cache_clear()
        dist.destroy_process_group()


def _objects():
    """The fake group has no values to give, so the collectives of Python objects are answered."""
    minibatches = step._minibatches

    def of_this_rank(*arguments, **options):
        with patch.object(Mesh, "concat", lambda _, values: [*values]):
            return [*minibatches(*arguments, **options)]

    yield patch.object(Mesh, "gather", lambda self, value: [value] * self.size)
    yield patch.object(Mesh, "broadcast", lambda _, value, source=0: value)
    yield patch.object(step, "_minibatches", of_this_rank)


def _fsdp_on_meta():
    """FSDP2 looks for a device's streams in `torch.<its type>`, and refuses meta weights."""
    yield patch.object(torch, "meta", torch.cpu, create=True)
    yield patch.object(_fully_shard, "_get_device_from_mesh", lambda _: torch.device("meta"))
    yield patch.object(FSDPParamGroup, "_validate_no_meta_params", lambda _: None)
