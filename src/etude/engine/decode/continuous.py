"""Sampling on the fast path, by continuous batching: as a turn ends, another takes its slot."""

from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

from etude.engine.decode.params import SamplingParams, StopCriteria
from etude.engine.decode.request import Request
from etude.engine.decode.runner import ModelRunner, Workspace
from etude.engine.decode.scheduler import Scheduler
from etude.engine.decode.session import Session
from etude.engine.decode.slots import SlotManager
from etude.engine.device.memory import ModelSize
from etude.engine.device.sizes import MAX_ROWS
from etude.engine.model.forward import Model
from etude.episode import Episode


class ContinuousSession(Session):
    def __init__(
        self, model: Model, sampling: SamplingParams, stop: StopCriteria, version: int,
        kv_budget: int, workspace: Workspace,
    ) -> None:  # fmt: skip
        super().__init__(sampling, stop, version)
        state = ModelSize.of(model.module).state_tokens(model.hardware.dtype)
        slots = SlotManager(workspace.cache, kv_budget, MAX_ROWS[model.hardware.device.type], state)
        self.scheduler = Scheduler(slots, model.token_budget, pads=model.path.graph)
        self._runner = ModelRunner(model, sampling, workspace)

    def release(self, episode: Episode) -> None:
        self.scheduler.release(episode)

    def _work(self, new: list[Request], awaited: Collection[Future[Any]]) -> list[Request]:
        """One decoding step, which gives every running sequence one more token."""
        if new:
            self.scheduler.add(new)
        schedule = self.scheduler.schedule()
        draws, routes = self._runner.run(schedule)
        for sequence, route in zip(schedule.running, routes, strict=False):
            episode = sequence.request.episode
            episode.sampled.routes[len(episode.completion_ids)] = route
        return self.scheduler.update(draws)
