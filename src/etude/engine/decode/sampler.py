"""The built-in sampler: the policy itself, on whichever path it takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from etude.engine.decode.decoder import Decoder, Workspace
from etude.engine.decode.draw import Sampling
from etude.engine.decode.long_rope import LongRopeSession
from etude.engine.decode.padded import PaddedDecoder
from etude.engine.decode.request import Ending
from etude.engine.decode.session import Sampler, Session
from etude.engine.model import modes
from etude.engine.model.forward import Model


@dataclass(frozen=True)
class BuiltinSampler(Sampler):
    model: Model
    ending: Ending
    kv_budget: int  # tokens in the cache
    kept_bytes: int = 0  # that may stay taken between sessions, so that graphs last
    _left: list[Workspace] = field(default_factory=list, init=False)  # by the last session

    @contextmanager
    def session(self, sampling: Sampling) -> Iterator[Session]:
        workspace = self._left.pop() if self._left else Workspace()
        with self.model.whole() as model:
            lasts = bool(self.kept_bytes) and model.path.graph and model is self.model
            places = workspace.weights if lasts else None
            with modes.decoding(model, places):
                session = self._decoder(model, sampling, workspace)
                if model.rope_switch:
                    long = self._decoder(model, sampling, Workspace())
                    session = LongRopeSession(session, long, model.module, model.rope_switch)
                yield session
        if lasts and workspace.size <= self.kept_bytes:
            self._left.append(workspace)

    def _decoder(self, model: Model, sampling: Sampling, workspace: Workspace) -> Session:
        budget = self.kv_budget // 2 if model.rope_switch else self.kv_budget
        own = model, sampling, self.ending, self.model.version, budget
        return PaddedDecoder(*own) if model.path.padded else Decoder(*own, workspace)
