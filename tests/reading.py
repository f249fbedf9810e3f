"""Compare deferred weights with those of a plain load."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from etude.engine.deferred import Deferred, values
from etude.engine.load.reading import deferring
from etude.engine.load.source import Source


def tensors_in(folder):
    files = Path(folder).glob("model*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def assert_deferred_as_loaded(name, dtype=torch.float32, read=()):
    """All weights but those that `read` names are unread. Returns both modules."""
    source = Source.find("model", str(name))
    with deferring():
        found = source.read(dtype)
    expected = source.read(dtype)
    filled = [n for n, p in found.named_parameters() if not isinstance(p, Deferred)]
    assert not [name for name in filled if not any(word in name for word in read)]
    assert [p.dtype for p in found.parameters()] == [p.dtype for p in expected.parameters()]
    for _ in range(2):  # reading a weight must not change what is read next
        weights = {name: values(weight) for name, weight in found.named_parameters()}
        torch.testing.assert_close(weights, dict(expected.named_parameters()), atol=0, rtol=0)
    buffers = [dict(module.named_buffers()) for module in (found, expected)]
    torch.testing.assert_close(*buffers, atol=0, rtol=0)
    return found, expected
