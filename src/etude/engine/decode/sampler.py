"""The built-in sampler: the policy itself, on whichever path it takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from etude.engine.decode.continuous import ContinuousSession
from etude.engine.decode.long_rope import LongRopeSession
from etude.engine.decode.padded import PaddedSession
from etude.engine.decode.params import SamplingParams, StopCriteria
from etude.engine.decode.runner import Workspace
from etude.engine.decode.session import Sampler, Session
from etude.engine.model import modes
from etude.engine.model.forward import Model


@dataclass(frozen=True)
class BuiltinSampler(Sampler):
    model: Model
    ending: StopCriteria
    kv_budget: int  # tokens in the cache
    kept_bytes: int = 0  # a workspace up to this size is kept for the next session
    _kept: list[Workspace] = field(default_factory=list, init=False)

    @contextmanager
    def session(self, sampling: SamplingParams) -> Iterator[Session]:
        workspace = self._kept.pop() if self._kept else Workspace()
        with self.model.whole() as model:
            reusable = bool(self.kept_bytes) and model.path.graph and model is self.model
            with modes.decoding(model, workspace.weights if reusable else None):
                session = self._session(model, sampling, workspace)
                if model.rope_switch:
                    long = self._session(model, sampling, Workspace())
                    session = LongRopeSession(session, long, model.module, model.rope_switch)
                yield session
        if reusable and workspace.nbytes <= self.kept_bytes:
            self._kept.append(workspace)

    def _session(self, model: Model, sampling: SamplingParams, workspace: Workspace) -> Session:
        budget = self.kv_budget // 2 if model.rope_switch else self.kv_budget
        arguments = model, sampling, self.ending, self.model.version, budget
        if model.path.padded:
            return PaddedSession(*arguments)
        return ContinuousSession(*arguments, workspace)
