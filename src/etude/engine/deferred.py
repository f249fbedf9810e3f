"""Weights whose values are made only when they are needed, so that a model need never be whole.

transformers and peft take a module of these for a loaded one. Whatever uses a weight's values
fills it first, so code that knows nothing of this costs memory, and still gets the right numbers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

# All that can be asked of a weight without filling it.
_WITHOUT_VALUES = {
    *("shape", "size", "dim", "ndim", "numel", "__len__"),
    *("dtype", "is_floating_point", "is_complex", "element_size", "device", "is_meta"),
    *("requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf"),
}


class Deferred(nn.Parameter):
    make: Callable[[], Tensor]  # its values, on the CPU, in memory that nothing else uses

    @classmethod
    def like(cls, weight: Tensor, make: Callable[[], Tensor], dtype: Any = None) -> "Deferred":
        result = cls(_blank(weight, dtype), weight.requires_grad)
        result.make = make
        return result

    def __deepcopy__(self, memo: Any) -> "Deferred":
        return self.like(self, self.make)

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (func.__self__ if func.__name__ in ("__get__", "__set__") else func).__name__
        if name == "detach":  # as `state_dict` does to every weight
            return cls.like(args[0], lambda: fill(args[0]).data).requires_grad_(False)
        if name not in _WITHOUT_VALUES:
            tree_map_only(cls, fill, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def _blank(weight: Tensor, dtype: torch.dtype | None) -> Tensor:
    return torch.tensor(torch.nan, device="cpu").to(dtype or weight.dtype).expand(weight.shape)


def fill(weight: Tensor) -> Tensor:
    """Make it a plain parameter, which holds its values."""
    if isinstance(weight, Deferred):
        made = weight.make()
        del weight.make
        weight.__class__ = nn.Parameter  # type: ignore[assignment]
        weight.data = made
    return weight


def values(weight: Tensor) -> Tensor:
    """A weight's values, which it does not keep if it is deferred."""
    return weight.make() if isinstance(weight, Deferred) else weight.detach()


def change(weight: Tensor, how: Callable[[Tensor], Tensor], dtype: Any = None) -> None:
    """Replace a weight's values with `how` of them, in `dtype`. A deferred weight stays so."""
    if isinstance(weight, Deferred):
        make = weight.make
        weight.make = lambda: how(make())
        with torch._C.DisableTorchFunctionSubclass():
            weight.data = _blank(weight, dtype)
    elif (changed := how(old := weight.detach())) is not old:
        weight.data = changed
