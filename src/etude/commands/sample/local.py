"""Replies from a model in this process."""

import logging
from collections.abc import Sequence

from etude.commands.sample.settings import SamplingSettings
from etude.config.tables import Settings
from etude.data.chat.lengths import Encoder
from etude.engine.decode.draw import Sampling
from etude.engine.device.hardware import Hardware, idle_gpu
from etude.engine.load.source import fingerprint, weight_sample
from etude.episode import Episode, Task
from etude.rollouts.player import Player
from etude.runs.display import Display
from etude.trainer.prompted import check_template_options, find_policy

log = logging.getLogger(__name__)


class LocalWriter:
    def __init__(self, settings: SamplingSettings, other_parameters: int) -> None:
        """`other_parameters` are those of the rewards' models, which share the memory."""
        self._settings, self._others, own = settings, other_parameters, settings.sample
        self._hardware = Hardware.choose(settings.device, settings.precision)
        shared = {key: getattr(settings, key) for key in ("model", "tokenizer", "out", "data")}
        shared |= {"method": "sample", "sample": own.model_dump(include={"opening", "kv_budget"})}
        self._in_training = Settings.model_validate(shared)
        self._policy = policy = find_policy(self._in_training)
        self._encoder = Encoder(
            policy.template, new_tokens=own.max_new_tokens, max_length=settings.data.max_length
        )
        check_template_options(settings.data.template_options, [policy.template])
        for note in policy.notes(self._in_training):
            Display().say(note)

    def fits(self, task: Task) -> bool:
        if fits := self._encoder.judge(task) != "dropped":
            self._policy.check_tokens(self._encoder.encode, task)
        return fits

    def prepare(self, task: Task) -> Task:
        return self._encoder.encode(task)

    def load(self) -> str:
        """Returns what tells this model from another."""
        if warning := idle_gpu(self._settings.device):
            log.warning("Warning: %s", warning)
        self._sampler = self._policy.load_sampler(self._in_training, self._hardware, self._others)
        return fingerprint(weight_sample(self._sampler.model.module.parameters()))

    def write(self, episodes: Sequence[Episode]) -> None:
        own, seed = self._settings.sample, self._settings.seed
        sampling = Sampling(own.max_new_tokens, own.temperature, own.top_p, own.top_k, seed)
        Player(self._sampler, self._policy.template).play(episodes, sampling)

    def close(self) -> None:
        pass
