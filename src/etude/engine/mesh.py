"""How a job's processes are arranged, and the collectives between them.

A mesh is a value that is passed to whatever communicates. On `SOLO`, the mesh of one process,
every collective is trivial.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from itertools import chain
from typing import Any, Literal, TypeVar, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from etude.errors import InputError, TrainingError, first_line

T = TypeVar("T")

Axis = Literal["replicate", "shard", "experts", "context", "tensor"]
AXES: tuple[Axis, ...] = get_args(Axis)  # outermost first: neighbouring ranks differ in the last


class PeerError(Exception):
    """What `together` raises in place of another rank's unexpected error."""


@dataclass(frozen=True)
class Mesh:
    """A grid of processes, with the number of them along each axis.

    What concerns the whole job, such as files and failures, uses the mesh itself. What concerns
    episodes uses `data`, since ranks that split one episode must not count it twice.
    """

    replicate: int = 1  # hold the same weights, and different episodes
    shard: int = 1  # hold a part of each weight, and different episodes
    experts: int = 1  # hold different experts, and different episodes
    context: int = 1  # hold different tokens of the same episodes
    tensor: int = 1  # hold a part of each layer, and the same tokens
    # Of all its processes. None for a single process, and for a job that is only planned.
    group: Any = field(default=None, repr=False)
    timeout: timedelta | None = None  # for which a rank waits for the others

    def __deepcopy__(self, memo: object) -> "Mesh":
        return self  # a process group cannot be copied

    @classmethod
    def world(cls) -> "Mesh":
        """All the processes that torch.distributed has joined, along the shard axis."""
        if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            return SOLO
        return cls(shard=dist.get_world_size(), group=dist.group.WORLD)

    @property
    def processes(self) -> int:
        """How many the job has, whether they run or are only planned."""
        return math.prod(getattr(self, axis) for axis in AXES)

    @property
    def size(self) -> int:
        """How many ranks take part in its collectives."""
        return self.processes if self.group else 1

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group) if self.group else 0

    @property
    def data(self) -> "Mesh":
        """The data-parallel ranks: this one, and those that hold other episodes."""
        return self.along("replicate", "shard", "experts")

    def along(self, *axes: Axis) -> "Mesh":
        """The ranks that differ from this one only along `axes`.

        The first call for some axes makes their process groups, so every rank of the job must
        make it.
        """
        return _along(self, axes)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.group:
            dist.all_gather_object(values, value, self.group)
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        return self.gather(value)[0]

    def barrier(self) -> None:
        self.gather(None)

    def concat(self, values: Sequence[T]) -> list[T]:
        """Every rank's values in one list."""
        return [*chain.from_iterable(self.gather(values))]

    def all_reduce(self, tensor: Tensor) -> None:
        """Replace a tensor with its sum over the ranks."""
        if self.group:
            dist.all_reduce(tensor, group=self.group)

    def share(self, values: Sequence[T]) -> list[T]:
        """This rank's part of a list that every rank has."""
        return [*values[self.rank :: self.size]]

    def balanced(self, items: Sequence[T], cost: Callable[[T], int]) -> list[T]:
        """This rank's part of a list that every rank has, in order, and of near-equal cost."""
        owners, rank = self._owners([*map(cost, items)]), self.rank
        return [item for item, owner in zip(items, owners, strict=True) if owner == rank]

    def rebalanced(
        self, local: Sequence[T], order: Callable[[T], Any], cost: Callable[[T], int]
    ) -> list[T]:
        """As `balanced`, where each rank has some items. An item is sent only to its new owner."""
        rank = self.rank
        everyone = sorted(self.concat([(order(x), rank, n, cost(x)) for n, x in enumerate(local)]))
        outgoing: list[dict[int, T]] = [{} for _ in range(self.size)]
        senders = set()
        for place, owner in enumerate(self._owners([entry[-1] for entry in everyone])):
            _, holder, number, _ = everyone[place]
            senders |= {holder} - {owner}
            if holder == rank:
                outgoing[owner][place] = local[number]
        kept, outgoing[rank] = outgoing[rank], {}
        for sender in sorted(senders):
            received: list[dict[int, T]] = [{}]
            dist.scatter_object_list(received, outgoing, group=self.group, group_src=sender)
            kept |= received[0]
        return [kept[place] for place in sorted(kept)]

    def _owners(self, costs: Sequence[int]) -> list[int]:
        """A rank for each item, so that the ranks' costs are nearly equal."""
        loads, owners = [0] * self.size, [0] * len(costs)
        for number in sorted(range(len(costs)), key=lambda n: -costs[n]):
            owners[number] = loads.index(min(loads))
            loads[owners[number]] += costs[number]
        return owners

    def equalize(self, batches: list[list[T]]) -> list[list[T]]:
        """Pad with empty micro-batches: a rank that ran fewer than the others would hang them."""
        return batches + [[] for _ in range(max(self.gather(len(batches))) - len(batches))]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Around work with no collective in it: what fails on one rank then fails on all."""
        raised: Exception | None = None
        sent: Exception | None = None
        try:
            yield
        except (InputError, TrainingError) as error:
            raised = sent = error
        except RuntimeError:  # as a collective raises, after which another could hang
            raise
        except Exception as error:  # which might not survive pickling
            raised, sent = error, PeerError(f"rank {self.rank} failed: {first_line(error)}")
        if failure := next(filter(None, self.gather(sent)), None):
            raise raised or failure


SOLO = Mesh()


@cache  # each group has communicators of its own, so all that use a mesh share them
def _along(mesh: Mesh, axes: tuple[Axis, ...]) -> Mesh:
    sizes = {axis: getattr(mesh, axis) for axis in axes}
    count = math.prod(sizes.values())
    if (group := mesh.group) and count < mesh.processes:
        grid = torch.tensor(dist.get_process_group_ranks(group))
        grid = grid.view([getattr(mesh, axis) for axis in AXES])
        others_first = sorted(range(len(AXES)), key=lambda n: AXES[n] in axes)
        members = grid.permute(others_first).reshape(-1, count).tolist()
        group, _ = dist.new_subgroups_by_enumeration(members, mesh.timeout)
    return Mesh(**sizes, group=group, timeout=mesh.timeout)
