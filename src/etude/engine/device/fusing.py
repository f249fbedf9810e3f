"""Fuse element-wise work with `torch.compile`.

Each layer's own forward is compiled, so its norms, rotary positions, gated product and residuals
keep transformers' formulas. Attention, scans and routers are left out, and run as plain Python
between the compiled parts. Those take any number of tokens, and all layers of a kind share them.
The start-up check compares the result with the plain model, and drops it if it fails.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.fx.experimental._config
from torch import nn

from etude.engine.overrides import Change, override
from etude.system.files import cache_folder

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# Of one function: in each mode, for one token and for many, and for each model and kind of layer.
_VARIANTS = 256
_VARIANTS_OF_A_LOSS = 32  # fewer, as one may read a number that changes at every step
_OPTIONS: dict[str, Any] = {
    "deterministic": True,  # a kernel that was chosen by a timing may add up in another order
    # One kernel for a norm's backward at every size. By default, each range of sizes compiles anew.
    "triton.mix_order_reduction_non_strict_mode": True,
}

# Has a compiled layer call a function as plain Python.
uncompiled: Callable[[F], F] = torch.compiler.disable


@cache
def compiled(function: Callable[..., T], *, whole: bool = True) -> Callable[..., T]:
    """Unless it must be `whole`, the parts of it that cannot be compiled run as they are."""
    # torch's default for its cache is a temporary folder, which may not outlast the job.
    if "torchinductor_" in os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torchinductor_"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "compiled")
    return torch.compile(function, dynamic=True, fullgraph=whole, options=_OPTIONS)


def fused_layers(layers: Iterable[nn.Module]) -> Iterator[Change]:
    """Compile the layers' forwards. The settings also hold for all else that is compiled."""
    shapes: Any = torch.fx.experimental._config
    yield torch._dynamo.config.patch(
        recompile_limit=_VARIANTS,
        specialize_float=True,
        # Or a sharded layer would reuse another's code, whatever its sizes and its adapter.
        skip_fsdp_guards=False,
    )
    yield shapes.patch(use_duck_shape=False)  # sizes that happen to be equal may differ later
    yield torch._functorch.config.patch(backward_pass_autocast="off")
    for layer in layers:
        yield override(layer, "forward", partial(_forward, layer))


def _forward(layer: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    if (layout := keywords.get("etude_layout")) is not None:  # or each type would compile anew
        keywords["etude_layout"] = SimpleNamespace(attend=layout.attend, scan=layout.scan)
    forward = inspect.unwrap(type(layer).forward)  # each of its decorators would trace it again
    return compiled(forward, whole=False)(layer, *arguments, **keywords)


def call_if_it_compiles(function: Callable[..., T], *arguments: Any) -> T:
    """For code that the start-up check may not reach, such as a user's loss or a draw with top-p.

    If it cannot be compiled, torch warns and runs it.
    """
    with torch._dynamo.config.patch(suppress_errors=True, recompile_limit=_VARIANTS_OF_A_LOSS):
        result: T = compiled(function, whole=False)(*arguments)
    return result
