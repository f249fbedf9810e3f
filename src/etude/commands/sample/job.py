"""Read the prompts, have them answered batch by batch, and keep the replies that pass."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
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
from etude.episode import Episode, Group, Task, differs, flatten
from etude.errors import InputError, ScoringError, StoppedError
from etude.rewards.passing import Passing
from etude.rewards.reward import Call
from etude.rewards.weighted import Rewards
from etude.rollouts.env.health import broken_tool
from etude.runs.changes import Change, real_changes, refuse
from etude.runs.display import Display
from etude.runs.fingerprints import fingerprint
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
_LAST_FEW = 2  # so few prompts at the very end may all fail through faults of their own
_READERS = {"the version": 1}  # raise it when the same file may give other tasks than before


@dataclass(frozen=True)
class Samples:
    path: Path  # of the JSON Lines file
    finished: bool  # False if it was interrupted; the same call goes on
    counts: dict[str, int]  # of the prompts, the rows that were kept, and each kind left out


def sample(config: str | os.PathLike[str] | None = None, /, **settings: Any) -> Samples:
    """Write a model's replies to a file, or go on with one. Takes the keys of `etude sample`.

    Raises InputError for bad input.
    """
    refuse_unused(given := checked(SamplingSettings, read_values(config, settings)))
    return write(given)


def write(settings: SamplingSettings) -> Samples:
    with ExitStack() as stack:
        output = stack.enter_context(RepliesFile(settings.out).opened())
        moved_rows = _check_settings(settings, output)
        writer = stack.enter_context(closing(_writer(settings)))
        rewards = stack.enter_context(closing(rewards_of(settings, writer.rollout, needed=False)))
        passing = _passing(settings, rewards, display := Display())
        inputs = Inputs(settings, RewardCheck(rewards), writer.policy, rollout=writer.rollout)
        return _Job(settings, writer, rewards, passing, output, display).run(inputs, moved_rows)


def _writer(settings: SamplingSettings) -> "LocalWriter | RemoteWriter":
    if settings.url:
        return RemoteWriter(settings)
    from etude.commands.sample.local import LocalWriter  # which imports torch

    return LocalWriter(settings)


def _check_settings(settings: SamplingSettings, output: RepliesFile) -> list[Change]:
    """Refuse other settings than the file's. Returns the changes in where the rows are."""
    values, before = settings.defining(), output.identity.get("fingerprints", {})
    now = {key: found for key, value in leaves(values) if (found := fingerprint(key, value))}
    output.identity["fingerprints"], changed = now, output.update("settings", values)
    problem = f"{output.path} holds replies from other settings"
    refuse(problem, real_changes(changed, before, now, rows=False))
    return real_changes(changed, before, now, rows=True)


def _passing(settings: SamplingSettings, rewards: Rewards, display: Display) -> Passing:
    """Decide which rewards a reply must pass, and refuse a filter that cannot work."""
    check_group_size(settings, comparing(rewards))
    if "min_score" in settings.model_fields_set and not rewards:
        raise no_effect("min_score", "there are no rewards, and env.factory has no get_reward()")
    passing = Passing.of(rewards, settings.min_score, relative=True)
    for entry in () if settings.pairs else rewards.entries:
        name, reward = entry.name, entry.reward
        if entry.weight < 0:
            raise InputError(
                f"The reward {name} has a negative weight, which would keep no reply out: each "
                "reward must reach min_score by itself. Have it score good replies high instead."
            )
        if name not in passing.rewards:
            if entry.weight:
                display.say(f"The reward {name} rates only a reply's form, and keeps none out.")
        elif reward.best_score is not None and reward.best_score < passing.min_score:
            raise InputError(
                f"The reward {name} never scores above {reward.best_score:g}, so no reply can "
                f"reach min_score={passing.min_score:g}. Lower that."
            )
    return passing


@dataclass
class _Job:
    settings: SamplingSettings
    writer: "LocalWriter | RemoteWriter"
    rewards: Rewards
    passing: Passing
    output: RepliesFile
    display: Display

    @property
    def _what(self) -> str:
        if self.settings.pairs:
            return "pairs"
        return "episodes" if self.settings.env.active else "replies"

    def run(self, inputs: Inputs, moved_rows: list[Change]) -> Samples:
        settings, output, counts = self.settings, self.output, self.output.counts
        rows = self._check_data(inputs, moved_rows)
        total = min(rows, settings.limit or rows)
        if counts["prompts"] < total:
            self.rewards.probe()
            weights = {"the model": self.writer.load(self.rewards.parameter_count())}
            problem = f"{output.path} holds replies from other weights"
            refuse(problem, output.update("weights", weights))
            self.rewards.load(settings.device, settings.precision)
        with suppress(StoppedError):
            self._write(inputs.streamed(counts["prompts"], total), total)
        output.add()  # so that the record keeps no copy of the last batch
        gone = [f"{counts[key]:,} {what}" for key, what in LEFT_OUT.items() if counts[key]]
        left_out = f" Left out: {', '.join(gone)}." if gone else ""
        self.display.say(f"{counts['kept']:,} {self._what} are in {output.path}.{left_out}")
        if counts["prompts"] < total:
            self.display.say("Stopped. The same command continues.")
        return Samples(output.path, counts["prompts"] >= total, dict(counts))

    def _check_data(self, inputs: Inputs, moved_rows: list[Change]) -> int:
        """Read every row, and refuse other rows than the file's. Returns their number."""
        output, out = self.output, self.output.path.resolve()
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

        if changed := output.update("data", {"the checksum of data.train": digest.hexdigest()}):
            if moved_rows or output.identity.get("readers") == _READERS:
                refuse(f"{output.path} holds replies from other data", moved_rows + changed)
            self.display.say(
                "The rows of data.train have changed, or read differently than under the etude "
                f"that began {output.path}. Sampling goes on after the first "
                f"{output.counts['prompts']:,} prompts; to start again, choose another out."
            )
        output.identity["readers"] = _READERS
        return rows

    def _write(self, tasks: Iterator[Task], total: int) -> None:
        """Batches that fail whole are held back, so that a lasting fault skips no prompt."""
        counts, unsaved, failed_batches = self.output.counts, Counter[str](), 0
        with stop_requests() as stop:
            while not stop.is_set() and (batch := [*islice(tasks, self.settings.sample.prompts)]):
                groups = self._answer(batch)
                fates, lines = self._pairs(groups) if self.settings.pairs else self._replies(groups)
                unsaved += Counter(fates) + Counter(prompts=len(batch))
                if faults := [*filter(None, map(_fault, flatten(groups)))]:
                    self.display.say(f"{len(faults):,} {self._what} failed. The first: {faults[0]}")
                failed = faults and not {"kept", "low", "tied"} & {*fates}
                failed_batches = failed_batches + 1 if failed else 0
                last = batch[-1].position + 1 == total
                excused = counts and unsaved["prompts"] <= _LAST_FEW
                if failed_batches >= _PATIENCE or (failed and last and not excused):
                    raise ScoringError("Every reply failed. Once that is mended, run this again.")
                if last or not failed:
                    self.output.add(lines, unsaved)
                    unsaved.clear()
                    asked = f"{counts['prompts']:,}/{total:,} prompts"
                    self.display.say(f"{asked}, {counts['kept']:,} {self._what} kept")

    def _answer(self, tasks: Sequence[Task]) -> list[Group]:
        """Have the replies written, and score those that have no flaw."""
        groups = [[Episode(t, n) for n in range(self.settings.sample.group_size)] for t in tasks]
        try:
            self.writer.write(flatten(groups))
            with abandonable():
                self.rewards.assign([[e for e in group if not flaw(e)] for group in groups], Call())
        finally:
            self.writer.release()
        return groups

    def _replies(self, groups: Sequence[Group]) -> tuple[list[str], str]:
        """What becomes of each reply, and the lines to write."""
        fates = {e: flaw(e) or self._verdict(e) for e in flatten(groups)}
        return [*fates.values()], "".join(lines_of(e) for e in fates if fates[e] == "kept")

    def _pairs(self, groups: Sequence[Group]) -> tuple[list[str], str]:
        """What becomes of each unusable reply and of each prompt, and the lines to write."""
        fates = [flaw(e) or "unscored" for e in flatten(groups) if flaw(e) or e.reward is None]
        usable = ([e for e in group if not flaw(e) and e.reward is not None] for group in groups)
        lines = [pair_line(group) if differs(group) else "" for group in usable]
        return fates + ["kept" if line else "tied" for line in lines], "".join(lines)

    def _verdict(self, episode: Episode) -> str:
        passed = self.passing.verdict(episode) if self.passing.rewards else True
        return "unscored" if passed is None else "kept" if passed else "low"


def _fault(episode: Episode) -> str | None:
    """What went wrong with the server, the environment, a tool or a reward, and not the reply."""
    if episode.interaction.outcome.crashed:
        return episode.interaction.outcome.feedback
    faults = [f"the reward {k}: {s.feedback}" for k, s in episode.scores.items() if s.crashed]
    fault = episode.sampled.refusal or broken_tool(episode) or next(iter(faults), None)
    return f"{episode.task.origin}: {fault}" if fault else None
