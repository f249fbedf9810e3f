"""Read the prompts, have them answered batch by batch, and keep the replies that pass."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.commands.sample.output import RepliesFile
from etude.commands.sample.remote import RemoteWriter
from etude.commands.sample.rows import LEFT_OUT, flaw, lines_of, pair_line
from etude.config.reading import checked, read_values
from etude.config.section import leaves
from etude.config.tables import SamplingSettings
from etude.config.unused import no_effect, refuse_unused
from etude.data.read.parts import training_parts
from etude.episode import Episode, Task, differs, flatten
from etude.errors import InputError, ScoringError, StoppedError
from etude.rewards.passing import Passing
from etude.rewards.reward import Call
from etude.rewards.weighted import Rewards
from etude.rollouts.env.health import broken_tool
from etude.runs.display import Display
from etude.runs.fingerprints import fingerprint, locates_rows, respelt
from etude.system.files import user_path
from etude.system.signals import abandonable
from etude.trainer.interrupts import stop_requests
from etude.trainer.preparing.inputs import (
    Inputs,
    RewardCheck,
    check_group_size,
    comparing,
    rewards_of,
)

if TYPE_CHECKING:
    from etude.commands.sample.local import LocalWriter

_PATIENCE = 3  # batches in a row in which every reply is refused or unscored
_STRAYS = 2  # so few prompts at the very end may all fail through faults of their own
_READERS = 1  # the version of how rows are read


@dataclass(frozen=True)
class Samples:
    path: Path  # of the JSON Lines file
    finished: bool  # False if it was interrupted; the same call goes on
    counts: dict[str, int]  # of the prompts, the rows that were kept, and each kind left out


def sample(config: str | os.PathLike[str] | None = None, /, **settings: Any) -> Samples:
    """Write a model's replies to a file, or go on with one. Takes the keys of `etude sample`.

    Raises InputError for bad input.
    """
    refuse_unused(own := checked(SamplingSettings, read_values(config, settings)))
    return write(own)


def write(settings: SamplingSettings) -> Samples:
    output = RepliesFile(settings.out)
    moved = _claim_settings(settings, output)
    writer: LocalWriter | RemoteWriter
    if settings.url:
        writer = RemoteWriter(settings)
    else:
        from etude.commands.sample import local

        writer = local.LocalWriter(settings)
    with closing(writer), closing(rewards_of(settings, writer.rollout, needed=False)) as rewards:
        passing = _passing(settings, rewards, display := Display())
        inputs = Inputs(settings, RewardCheck(rewards), writer.policy, rollout=writer.rollout)
        finished = _Writing(settings, writer, rewards, passing, output, display, moved).run(inputs)
    return Samples(output.path, finished, dict(output.counts))


def _claim_settings(settings: SamplingSettings, output: RepliesFile) -> bool:
    """As in training, a file may be spelt otherwise, or have moved. Returns whether rows have."""
    values = settings.defining()
    found = {key: fingerprint(key, value) for key, value in leaves(values)}
    prints = {key: value for key, value in found.items() if value}
    before = output.swap("fingerprints", prints)

    def relocated(key: str, old: Any, new: Any) -> bool:
        """Their checksum will tell. It does not cover a data set's name in a mix."""
        renamed = key.endswith(".path") and "unset" in (old, new)
        return locates_rows(key) and not renamed and not respelt(key, old, new)

    def same(key: str, old: Any, new: Any) -> bool:
        alike = key in before and before[key] == prints.get(key)
        return alike or respelt(key, old, new) or relocated(key, old, new)

    moved = any(relocated(*change) for change in output.changes("settings", values))
    output.claim("settings", values, same)
    return moved


def _passing(settings: SamplingSettings, rewards: Rewards, display: Display) -> Passing:
    check_group_size(settings, comparing(rewards))
    if "min_score" in settings.model_fields_set and not rewards:
        raise no_effect("min_score", "there are no rewards, and env.factory has no get_reward()")
    passing = Passing.of(rewards, settings.min_score, relative=True)
    for own in () if settings.pairs else rewards.entries:
        name, reward = own.name, own.reward
        if own.weight < 0:
            raise InputError(
                f"The reward {name} has a negative weight, which would keep no reply out: each "
                "reward must reach min_score by itself. Have it score good replies high instead."
            )
        if name not in passing.rewards:
            if own.weight:
                display.say(f"The reward {name} rates only a reply's form, and keeps none out.")
        elif reward.best_score is not None and reward.best_score < passing.min_score:
            raise InputError(
                f"The reward {name} never scores above {reward.best_score:g}, so no reply can "
                f"reach min_score={passing.min_score:g}. Lower that."
            )
    return passing


@dataclass
class _Writing:
    settings: SamplingSettings
    writer: "LocalWriter | RemoteWriter"
    rewards: Rewards
    passing: Passing
    output: RepliesFile
    display: Display
    rows_moved: bool

    @property
    def _what(self) -> str:
        if self.settings.pairs:
            return "pairs"
        return "episodes" if self.settings.env.active else "replies"

    def run(self, inputs: Inputs) -> bool:
        settings, output = self.settings, self.output
        rows = self._check_data(inputs)
        total, done = min(rows, settings.limit or rows), output.counts["prompts"]
        if done < total:
            self.rewards.probe()
            output.claim("weights", {"the model": self.writer.load(self.rewards.parameter_count())})
            self.rewards.load(settings.device, settings.precision)
        with output.opened(), suppress(StoppedError):
            self._write(inputs.streamed(done, total), total)
        counts = output.counts
        gone = [f"{counts[key]:,} {what}" for key, what in LEFT_OUT.items() if counts[key]]
        left_out = f" Left out: {', '.join(gone)}." if gone else ""
        self.display.say(f"{counts['kept']:,} {self._what} are in {output.path}.{left_out}")
        if counts["prompts"] < total:
            self.display.say("Stopped. The same command continues.")
        return counts["prompts"] >= total

    def _check_data(self, inputs: Inputs) -> int:
        out = self.output.path.resolve()
        for part in training_parts(self.settings.data, replies=None):
            place = user_path(part.source.name).resolve()
            if out.is_relative_to(place) or fnmatch(str(out), str(place)):
                raise InputError(f"out would be read as part of {part.source.key}. Choose another.")
        digest, rows = hashlib.blake2b(digest_size=8), 0
        for task in inputs.stream():
            rows += 1
            inputs.scoring.see(task)
            # An image is in the messages by its content; an object's text has its address.
            columns = {k: v for k, v in task.columns.items() if k != task.image_column}
            content = [task.messages, task.tools, columns]
            digest.update(json.dumps(content, skipkeys=True, default=str).encode())
        inputs.scoring.conclude()
        for note in inputs.notes:
            self.display.say(note)

        checksum = {"the checksum of data.train": digest.hexdigest()}
        excused = self.output.lacks("readers") and not self.rows_moved
        if excused and self.output.swap("data", checksum) not in ({}, checksum):
            self.display.say(
                "The rows of data.train have changed, or read differently than under the etude "
                f"that began {self.output.path}. Sampling goes on after the first "
                f"{self.output.counts['prompts']:,} prompts; to start again, choose another out."
            )
        self.output.claim("readers", {"the version": _READERS})
        self.output.claim("data", checksum)
        return rows

    def _write(self, tasks: Iterator[Task], total: int) -> None:
        """Batches that fail whole are held back, so that a lasting fault skips no prompt."""
        own, held, barren = self.settings.sample, Counter[str](), 0
        with stop_requests() as interrupted:
            while not interrupted.is_set() and (some := [*islice(tasks, own.prompts)]):
                episodes, fates, lines = self._batch(some)
                held += Counter(fates) + Counter(prompts=len(some))
                faults = [*filter(None, map(_fault, episodes))]
                if faults:
                    self.display.say(f"{len(faults):,} {self._what} failed. The first: {faults[0]}")
                barren = barren + 1 if faults and not {"kept", "low", "tied"} & {*fates} else 0
                last = some[-1].position + 1 == total
                stray = self.output.counts and held["prompts"] <= _STRAYS
                if barren >= _PATIENCE or (barren and last and not stray):
                    raise ScoringError("Every reply failed. Once that is mended, run this again.")
                if not barren or last:
                    self.output.add(lines, held)
                    held, counts = Counter(), self.output.counts
                    asked = f"{counts['prompts']:,}/{total:,} prompts"
                    self.display.say(f"{asked}, {counts['kept']:,} {self._what} kept")

    def _batch(self, tasks: Sequence[Task]) -> tuple[list[Episode], list[str], str]:
        """The replies, what becomes of them, and the lines to write."""
        groups = [[Episode(t, n) for n in range(self.settings.sample.group_size)] for t in tasks]
        try:
            self.writer.write(episodes := flatten(groups))
            with abandonable():
                self.rewards.assign([[e for e in group if not flaw(e)] for group in groups], Call())
        finally:
            self.writer.release()
        if self.settings.pairs:
            fates = [flaw(e) or "unscored" for e in episodes if flaw(e) or e.reward is None]
            usable = (
                [e for e in group if not flaw(e) and e.reward is not None] for group in groups
            )
            pairs = [pair_line(group) if differs(group) else "" for group in usable]
            return episodes, fates + ["kept" if line else "tied" for line in pairs], "".join(pairs)
        fates = [flaw(episode) or self._verdict(episode) for episode in episodes]
        kept = (e for e, fate in zip(episodes, fates, strict=True) if fate == "kept")
        return episodes, fates, "".join(map(lines_of, kept))

    def _verdict(self, episode: Episode) -> str:
        passed = self.passing.verdict(episode) if self.passing.rewards else True
        return "unscored" if passed is None else "kept" if passed else "low"


def _fault(episode: Episode) -> str | None:
    """What went wrong with the server, the environment, a tool or a reward, and not the reply."""
    if episode.interaction.outcome.crashed:
        return episode.interaction.outcome.feedback
    faults = [f"the reward {k}: {s.feedback}" for k, s in episode.scores.items() if s.crashed]
    fault = episode.extras.get("refusal") or broken_tool(episode) or next(iter(faults), None)
    return f"{episode.task.origin}: {fault}" if fault else None
