"""Collectives with a gradient.

The loss of a job is the sum of its ranks' losses, and each backward here is its forward's adjoint.
So a weight's gradient is always the sum of what the ranks that use it have found.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from etude.engine.mesh import Mesh

Linear = Callable[[Tensor], Tensor]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, function: Linear, adjoint: Linear) -> Tensor:
        ctx.adjoint = adjoint
        return function(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.adjoint(gradient), None, None


_apply: Callable[[Tensor, Linear, Linear], Tensor] = _Collective.apply


def all_gather(mesh: Mesh, rows: Tensor) -> Tensor:
    return _apply(rows, mesh.all_gather, mesh.reduce_scatter)


def reduce_scatter(mesh: Mesh, rows: Tensor) -> Tensor:
    return _apply(rows, mesh.reduce_scatter, mesh.all_gather)


def all_to_all(
    mesh: Mesh, rows: Tensor, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    there = partial(mesh.all_to_all, sent=sent, received=received)
    return _apply(rows, there, partial(mesh.all_to_all, sent=received, received=sent))


def split_by_columns(mesh: Mesh, rows: Tensor) -> Tensor:
    """[this rank's rows, all columns, …] → [all rows, this rank's columns, …]."""
    return all_to_all(mesh, rows.unflatten(1, (mesh.size, -1)).transpose(0, 1).flatten(0, 1))


def split_by_rows(mesh: Mesh, columns: Tensor) -> Tensor:
    """The inverse of `split_by_columns`."""
    by_rank = torch.unflatten(all_to_all(mesh, columns), 0, (mesh.size, -1))
    return by_rank.transpose(0, 1).flatten(1, 2)
