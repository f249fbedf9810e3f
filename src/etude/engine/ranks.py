"""Collectives between a run's processes. In a single process every function here is trivial."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any, TypeVar

import torch.distributed as dist

from etude.errors import InputError, TrainingError, first_line

T = TypeVar("T")

_alone = ContextVar("alone", default=False)


class RankError(Exception):
    """What `all_or_none` raises on every rank."""


class PeerError(Exception):
    """What `together` raises in place of another rank's unexpected error."""


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized() and not _alone.get()


def world_size() -> int:
    return dist.get_world_size() if _joined() else 1


def rank() -> int:
    return dist.get_rank() if _joined() else 0


@contextmanager
def alone() -> Iterator[None]:
    """Work as if there were no other rank."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    for failure in values:
        if isinstance(failure, RankError):
            raise failure
    return values


def pooled(values: Sequence[T]) -> list[T]:
    """Every rank's values in one list."""
    return [*chain.from_iterable(gather(values))]


def share(values: Sequence[T]) -> list[T]:
    """This rank's part of a list that every rank has."""
    return [*values[rank() :: world_size()]]


def _owners(costs: Sequence[int]) -> list[int]:
    """A rank for each item, so that the ranks' costs are nearly equal."""
    loads, owners = [0] * world_size(), [0] * len(costs)
    for number in sorted(range(len(costs)), key=lambda n: -costs[n]):
        owners[number] = loads.index(min(loads))
        loads[owners[number]] += costs[number]
    return owners


def balanced(items: Sequence[T], cost: Callable[[T], int]) -> list[T]:
    """This rank's part of a list that every rank has, in order, and of near-equal cost."""
    owners = _owners([*map(cost, items)])
    return [item for item, owner in zip(items, owners, strict=True) if owner == rank()]


def rebalanced(own: Sequence[T], order: Callable[[T], Any], cost: Callable[[T], int]) -> list[T]:
    """Likewise, where each rank has some of the items. An item is sent only to its new owner."""
    everyone = sorted(pooled([(order(x), rank(), n, cost(x)) for n, x in enumerate(own)]))
    parcels: list[dict[int, T]] = [{} for _ in range(world_size())]
    senders = set()
    for place, owner in enumerate(_owners([entry[-1] for entry in everyone])):
        _, holder, number, _ = everyone[place]
        senders |= {holder} - {owner}
        if holder == rank():
            parcels[owner][place] = own[number]
    kept, parcels[rank()] = parcels[rank()], {}
    for sender in sorted(senders):
        received: list[dict[int, T]] = [{}]
        dist.scatter_object_list(received, parcels, sender)
        kept |= received[0]
    return [kept[place] for place in sorted(kept)]


def equalize(batches: list[list[T]]) -> list[list[T]]:
    """Pad with empty micro-batches: a rank that ran fewer than the others would hang them."""
    return batches + [[] for _ in range(max(gather(len(batches))) - len(batches))]


@contextmanager
def together() -> Iterator[None]:
    """Around work with no collective in it: what fails on one rank then fails on all."""
    own: Exception | None = None
    told: Exception | None = None
    try:
        yield
    except (InputError, TrainingError) as error:
        own = told = error
    except (RuntimeError, RankError):  # as a collective raises, after which another could hang
        raise
    except Exception as error:  # which might not survive pickling
        own, told = error, PeerError(f"rank {rank()} failed: {first_line(error)}")
    if failure := next(filter(None, gather(told)), None):
        raise own or failure


@contextmanager
def all_or_none() -> Iterator[None]:
    """Around a user's code that has collectives in it, each of which starts with a `gather`.

    A rank that fails tells the others in place of whichever they have reached.
    """
    failure = None
    try:
        yield
    except (InputError, TrainingError, RankError):
        raise
    except Exception as error:
        failure = RankError(first_line(error))
    gather(failure)
