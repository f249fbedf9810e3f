"""Count the kernels, FLOP, bytes moved and live memory of torch code that runs on meta tensors.

A kernel is taken to read each input once and to write each output once. Views, allocations and
work on the host's tensors are no kernels. `scheduling.py` adds the kernels of compiled code.
Collectives and copies to or from the host are counted apart, by the bytes that this rank sends.
"""

import gc
import math
import weakref
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "_grouped_mm"}
FLASH = {"_flash_attention_forward", "_flash_attention_backward"}
GATHERS = {"index", "index_select", "gather", "embedding"}
# These touch only some rows of their first argument, this many times each.
SCATTERS = {"index_copy_": 1, "index_put_": 1, "_index_put_impl_": 1, "index_add_": 2}
OVERWRITES = {"copy_", "fill_", "zero_"}
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# By the name of torch's operator: its kind, and the argument that holds the rows of all ranks.
COLLECTIVES = {
    "_allgather_base_": ("all-gather", 0),
    "_reduce_scatter_base_": ("reduce-scatter", 1),
    "allreduce_": ("all-reduce", 0),
    "alltoall_base_": ("all-to-all", 1),
    "all_gather_into_tensor": ("all-gather", None),  # its result does
    "all_reduce": ("all-reduce", 0),
}
HOST_COPY = "to and from the host"
_LARGE = 1 << 20  # elements


@dataclass
class Work:
    kernels: int = 0
    flop: int = 0
    bytes: int = 0
    seconds: float = 0.0


@dataclass
class Traffic:
    calls: int = 0
    within: float = 0.0  # bytes that this rank sends within its node
    across: float = 0.0  # and to other nodes


class Tally(defaultdict):
    """The `Work` in "products", in "attention" and in "other" kernels."""

    def __init__(self):
        super().__init__(Work)
        self.calls, self.moved = Counter(), Counter()  # by the kernel's name
        self.traffic = defaultdict(Traffic)  # by the kind of collective, or HOST_COPY
        self.tokens = 0  # that a layer was given
        self.kept = 0  # the most bytes a token that one of its forwards left for the backward

    def total(self, field):
        return sum(getattr(work, field) for work in self.values())


def tensors(value):
    if isinstance(value, Tensor):
        return [value]
    return [x for each in value for x in tensors(each)] if isinstance(value, list | tuple) else []


def size(values):
    """The bytes of the tensors among them. A broadcast tensor is read once."""
    return sum(
        x.element_size() * math.prod(n for n, step in zip(x.shape, x.stride(), strict=True) if step)
        for x in tensors(values)
        if x.numel()
    )


def pairs(lengths):
    """The (query, key) pairs that attention scores in the sequences of a `SeqLens`."""
    sizes = zip(lengths.queries, lengths.keys, strict=True)
    if not lengths.causal:
        return sum(queries * keys for queries, keys in sizes)
    seen = (count for queries, keys in sizes for count in range(keys - queries + 1, keys + 1))
    return sum(min(count, lengths.window or count) for count in seen)


class Counting(TorchDispatchMode):
    """Meta tensors have no values, so whatever the host reads back from one is all ones."""

    def __init__(self, seconds=lambda flop, moved, dtype: 0.0, node=8):
        super().__init__()
        self._node = node  # the ranks on one
        self._seconds = seconds  # of one kernel
        self.pairs = 0  # that the next call of flash scores, as its offsets cannot be read
        self.row_lengths = []  # likewise, of the rows of a paged call
        self.live = self.peak = 0
        self.graphs = 0  # compiled, with a forward and its backward as two
        self.whole, self.layer = Tally(), Tally()
        self._storages, self._shapes = {}, {}
        self._in_layer, self._nodes, self._parameters = False, [], set()

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or Dynamo would run everything uncompiled

    @contextmanager
    def following_resizes(self):
        """FSDP2 frees a layer's weights by resizing their memory, which is no operator."""
        resize = torch.UntypedStorage.resize_

        def counted(storage, size):
            if id(storage) in self._storages:
                self.live += size - self._storages[id(storage)]
                self._storages[id(storage)], self.peak = size, max(self.peak, self.live)
            return resize(storage, size)

        with patch.object(torch.UntypedStorage, "resize_", counted):
            yield

    @contextmanager
    def measuring(self, layer):
        """Start the counts afresh, with those of one layer's forwards and backwards also apart."""
        gc.collect()  # tracing leaves its example tensors in cycles
        self.whole, self.layer, self.peak = Tally(), Tally(), self.live
        self._nodes, self._parameters = [], {*layer.parameters()}
        first = before = 0

        def enter(_, inputs):
            nonlocal first, before
            before = self.live
            self._in_layer, first = True, torch.autograd._get_sequence_nr()
            self.layer.tokens += inputs[0].shape[:2].numel()

        def leave(_, inputs, __):
            if torch.is_grad_enabled():
                kept = (self.live - before) // inputs[0].shape[:2].numel()
                self.layer.kept = max(self.layer.kept, kept)
            self._in_layer = False
            self._nodes.append(range(first, torch.autograd._get_sequence_nr()))

        with layer.register_forward_pre_hook(enter), layer.register_forward_hook(leave):
            yield
        self.whole, self.layer = Tally(), Tally()  # so that later work leaves the caller's alone

    def hold(self, values):
        """Count their memory until it is freed."""
        plain = (getattr(x, "_local_tensor", getattr(x, "elem", x)) for x in tensors(values))
        for storage in (x.untyped_storage() for x in plain if x.is_meta):
            if (key := id(storage)) not in self._storages:
                self._storages[key] = storage.nbytes()
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, key)
        self.peak = max(self.peak, self.live)

    def _free(self, key):
        self.live -= self._storages.pop(key)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if DTensor in types:
            return NotImplemented  # it comes back as operators on this rank's parts
        if torch._guards.active_fake_mode():  # in which DTensor works out the whole's shape
            return func(*args, **kwargs)
        if "c10d" in func.namespace:
            return self._collective(func, args, kwargs)
        if _is_composite(func):  # as inference mode hands these over whole
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        inputs = tensors([*args, *kwargs.values()])
        on_device = any(x.is_meta for x in inputs)
        if on_device and name == "_local_scalar_dense":
            return torch.ones((), dtype=args[0].dtype).item()
        if on_device and name == "_to_copy" and str(kwargs.get("device")) == "cpu":
            self.send(HOST_COPY, size(args[0]), 0)
            return _ones(args[0].shape, kwargs.get("dtype") or args[0].dtype)
        if on_device and name == "copy_" and args[0].is_meta != args[1].is_meta:
            self.send(HOST_COPY, args[0].nbytes, 0)
            return args[0]
        if name == "_to_copy" and not on_device and str(kwargs.get("device")) == "meta":
            self.send(HOST_COPY, args[0].nbytes, 0)
            self.hold(result := func(*args, **kwargs))
            return result
        if name in FLASH:
            result = _flash_outputs(name, *args)
        else:
            result = self._run(func, args, kwargs) if on_device else func(*args, **kwargs)
        self.hold([inputs, result])
        if on_device or any(x.is_meta for x in tensors(result)):
            self.add_operator(func, args, kwargs, result)
        return result

    def _collective(self, func, args, kwargs):
        """All-to-all sends to each rank directly. The others go round a ring, in which one rank of
        each node sends to the next node, and the ranks take turns at being that one."""
        result, name = func(*args, **kwargs), func.overloadpacket.__name__
        self.hold([args, result])
        if name in ("wait_tensor", "_wrap_tensor_autograd"):
            return result
        kind, whole = COLLECTIVES[name]
        ranks = dist.get_process_group_ranks(_group(args))
        others = len(ranks) - 1
        near = sum(rank // self._node == dist.get_rank() // self._node for rank in ranks)
        sent = size(result if whole is None else args[whole]) * others / len(ranks)
        sent *= 2 if kind == "all-reduce" else 1
        if near == len(ranks):
            across = 0
        else:
            across = sent * (len(ranks) - near) / others if kind == "all-to-all" else sent / near
        self.send(kind, sent - across, across)
        return result

    def send(self, kind, within, across):
        traffic = self.whole.traffic[kind]
        traffic.calls += 1
        traffic.within += within
        traffic.across += across

    def _run(self, func, args, kwargs):
        """torch works out most meta results in Python, slowly, so their shapes are remembered."""
        if func.is_view or torch.Tag.inplace_view in func.tags or "view" in func.name():
            return func(*args, **kwargs)
        key = func, _signature([args, [*kwargs.items()]])
        if key in self._shapes:
            if (known := self._shapes[key]) is None:
                return args[0]
            return torch.empty_strided(*known[:2], dtype=known[2], device="meta")
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result is args[0]:
            self._shapes[key] = None
        elif isinstance(result, Tensor) and not func._schema.is_mutable:
            self._shapes[key] = result.shape, result.stride(), result.dtype
        return result

    def add_operator(self, func, args, kwargs, result):
        name, written = func.overloadpacket.__name__, tensors(result)
        inputs = tensors([*args, *kwargs.values()])
        if not func._schema.is_mutable:
            storages = {id(x.untyped_storage()) for x in inputs}
            written = [x for x in written if id(x.untyped_storage()) not in storages]
        elif not written:  # such as a fused optimiser, which does not write the gradients
            given = zip(func._schema.arguments, args, strict=False)
            changed = (x for a, x in given if a.is_write and a.name != "grads")
            written = tensors([*changed])
        if name in ALLOCATIONS or torch.Tag.inplace_view in func.tags or not size(written):
            return
        kind, flop, moved = "other", 0, size(inputs) + size(written) - size(kwargs.get("out"))
        if name in FLASH:
            kind, (flop, moved) = "attention", self._flash_work(name, args, kwargs, moved)
        elif name.rstrip("_") in PRODUCTS:
            left, right = args[1:3] if "add" in name else args[:2]
            kind, flop = "products", 2 * left.numel() * right.shape[-1]
        elif name in GATHERS:
            moved = size(inputs[1:]) + 2 * size(written)
        elif name.startswith("_embedding_bag"):
            rows = min(len(args[0]), args[1].numel())
            moved = size(inputs[1:]) + rows * size(args[0]) // len(args[0]) + size(written[0])
        elif name in SCATTERS:
            moved = size(inputs[1:]) + SCATTERS[name] * size(inputs[-1])
        elif name in OVERWRITES or name.startswith("new_") or name.endswith("_like"):
            moved -= size(inputs[0])
        self.add(name, kind, flop, moved, written[0].dtype)

    def add_flex(self, name, query, key, value, moved):
        """As for flash, but values may differ in width. All are [1, heads, tokens, width]."""
        of_keys, of_values = (3, 2) if name.endswith("backward") else (1, 1)
        widths = of_keys * key.shape[-1] + of_values * value.shape[-1]
        self.add(name, "attention", 2 * self.pairs * query.shape[1] * widths, moved, query.dtype)

    def add(self, name, kind, flop, moved, dtype):
        for tally in (self.whole, self.layer) if self._is_in_layer() else (self.whole,):
            work = tally[kind]
            work.kernels += 1
            work.flop += flop
            work.bytes += moved
            work.seconds += self._seconds(flop, moved, dtype)
            tally.calls[name] += 1
            tally.moved[name] += moved

    def _flash_work(self, name, args, kwargs, moved):
        """The forward has two products for each pair, and the backward five."""
        (_, heads, width), scored = args[0].shape, self.pairs
        if kwargs.get("block_table") is not None:  # each row reads its own keys, not all the pages
            left = kwargs.get("window_size_left")
            scored = sum(n if left is None else min(n, left + 1) for n in self.row_lengths)
            moved += 2 * scored * args[1].shape[2] * width * args[1].element_size()
            moved -= size(args[1:3])
        return (4 if name.endswith("forward") else 10) * scored * heads * width, moved

    def _is_in_layer(self):
        if (node := torch._C._current_autograd_node()) is None:
            return self._in_layer
        if hasattr(node, "variable"):  # it adds up a parameter's gradient
            return node.variable in self._parameters
        return any(node._sequence_nr() in made for made in self._nodes)


def _ones(shape, dtype):
    """A large tensor, such as an optimiser's state, takes none of this machine's memory."""
    if shape.numel() > _LARGE:
        return torch.ones((), dtype=dtype).expand(shape)
    return torch.ones(shape, dtype=dtype)


def _group(args):
    """A collective is given its process group, or else that group's name comes last."""
    for boxed in (each for each in args if isinstance(each, torch.ScriptObject)):
        return dist.ProcessGroup.unbox(boxed)
    return dist.distributed_c10d._resolve_process_group(args[-1])


@cache
def _is_composite(func):
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    native = func.namespace == "aten" and torch._C._dispatch_has_kernel(func.name())
    return native and has(func.name(), "CompositeImplicitAutograd") and not has(func.name(), "CPU")


def _signature(value):
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return (*map(_signature, value),) if isinstance(value, list | tuple) else (type(value), value)


def _flash_outputs(name, first, *others):
    if name.endswith("backward"):
        return (*map(torch.empty_like, others[:3]),)
    logsumexp = first.new_empty(first.shape[1], len(first), dtype=torch.float32)
    return torch.empty_like(first), logsumexp, *(first.new_empty(0) for _ in range(3))
