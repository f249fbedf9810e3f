"""Keep fewer activations: what one cheap operation can rebuild is rebuilt in backward.

A transformer layer saves its norms' outputs, its activation and its gated product, although
autograd already holds what they were made from. Dropping them about halves a layer's memory for
a few element-wise passes, with no matrix product repeated and no bit of the gradient changed.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Recipe = Callable[[], Tensor]


def recomputed_activations() -> AbstractContextManager[None]:
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _recipe(tensor: Tensor) -> Recipe | None:
    node: Any = tensor.grad_fn
    if node is None or "recipe" in vars(tensor):
        return vars(tensor).get("recipe")
    if node.name() == "SiluBackward0":
        return lambda: F.silu(node._saved_self)
    # A product holds both factors only when both need a gradient.
    if node.name() == "MulBackward0" and all(parent for parent, _ in node.next_functions):
        return lambda: node._saved_self * node._saved_other
    return None


def _pack(tensor: Tensor) -> Recipe:
    base = tensor if tensor._base is None else tensor._base
    recipe = _recipe(base) if base._version == 0 and base.is_contiguous() else None
    if recipe is None:
        kept = tensor.detach()  # the tensor itself would make a cycle with its graph
        return lambda: kept
    view = (tensor.shape, tensor.stride(), tensor.storage_offset())
    return lambda: recipe().contiguous().as_strided(*view)


def _unpack(recipe: Recipe) -> Tensor:
    with torch.no_grad():
        return recipe()
