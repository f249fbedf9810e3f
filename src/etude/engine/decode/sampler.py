"""The built-in sampler: the policy itself, on whichever path it takes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from etude.engine.decode.decoder import Decoder
from etude.engine.decode.draw import Sampling
from etude.engine.decode.padded import PaddedDecoder
from etude.engine.decode.request import Ending
from etude.engine.decode.session import Sampler, Session
from etude.engine.device.decode_weights import decode_weights
from etude.engine.model.forward import Model
from etude.engine.model.vision import text_side


@dataclass(frozen=True)
class BuiltinSampler(Sampler):
    model: Model
    ending: Ending
    kv_budget: int  # tokens in the cache

    @contextmanager
    def session(self, sampling: Sampling) -> Iterator[Session]:
        with self.model.whole() as model, model.mode(), torch.inference_mode():
            kind = PaddedDecoder if model.path.padded else Decoder
            weights = decode_weights(text_side(model.module), model.hardware)
            with weights if model.path.packed else nullcontext():
                yield kind(model, sampling, self.ending, self.model.version, self.kv_budget)
