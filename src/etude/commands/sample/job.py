"""Read the prompts, have them answered batch by batch, and keep the replies that pass."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import islice
from typing import TYPE_CHECKING

from etude.commands.sample.output import RepliesFile
from etude.commands.sample.remote import RemoteWriter
from etude.config.tables import SamplingSettings
from etude.data.chat.replies import split_thinking
from etude.data.read.masks import row_weights
from etude.data.read.parts import training_parts
from etude.episode import Episode, Task, flatten
from etude.errors import InputError, ScoringError, StoppedError
from etude.rewards.passing import Passing
from etude.rewards.reward import Call
from etude.rewards.weighted import Rewards
from etude.runs.display import Display
from etude.runs.folder import json_line
from etude.system.files import user_path
from etude.system.signals import abandonable
from etude.trainer.interrupts import stop_requests
from etude.trainer.preparing.inputs import Inputs, RewardCheck, check_group_size, comparing

if TYPE_CHECKING:
    from etude.commands.sample.local import LocalWriter

_LEFT_OUT = {
    "truncated": "cut off (raise sample.max_new_tokens)",
    "empty": "with no answer",
    "low": "below min_score",
    "unscored": "that a reward failed on or did not score",
    "refused": "refused by the server",
}
_PATIENCE = 3  # batches in a row in which every reply is refused or unscored
_STRAYS = 2  # so few prompts at the very end may all fail through faults of their own
_READERS = 1  # the version of how rows are read
_REPLACED = ("messages", "conversations", "completion", "reasoning_content", "tools")


def sample(settings: SamplingSettings) -> bool:
    """Returns whether it finished, as against being interrupted."""
    output = RepliesFile(settings.out)
    output.claim("settings", settings.defining())
    with closing(Rewards(settings.rewards)) as rewards:
        passing = _passing(settings, rewards, display := Display())
        writer: LocalWriter | RemoteWriter
        if settings.url:
            writer = RemoteWriter(settings)
        else:
            from etude.commands.sample import local

            writer = local.LocalWriter(settings, rewards.parameter_count())
        with closing(writer):
            inputs = Inputs(settings, RewardCheck(rewards), writer.policy)
            return _Writing(settings, writer, rewards, passing, output, display).run(inputs)


def _passing(settings: SamplingSettings, rewards: Rewards, display: Display) -> Passing:
    check_group_size(settings, comparing(rewards))
    passing = Passing.of(rewards, settings.min_score, relative=True)
    for own in rewards.entries:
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

    def run(self, inputs: Inputs) -> bool:
        settings, output = self.settings, self.output
        rows = self._check_data(inputs)
        total, done = min(rows, settings.limit or rows), output.counts["prompts"]
        if done < total:
            self.rewards.probe()
            output.claim("weights", {"the model": self.writer.load()})
            self.rewards.load(settings.device, settings.precision)
        with output.opened(), suppress(StoppedError):
            self._write(inputs.streamed(done, total), total)
        counts = output.counts
        gone = [f"{counts[key]:,} {what}" for key, what in _LEFT_OUT.items() if counts[key]]
        left_out = f" Left out: {', '.join(gone)}." if gone else ""
        self.display.say(f"{counts['kept']:,} replies are in {output.path}.{left_out}")
        if counts["prompts"] < total:
            self.display.say("Stopped. The same command continues.")
        return counts["prompts"] >= total

    def _check_data(self, inputs: Inputs) -> int:
        out = self.output.path.resolve()
        for part in training_parts(self.settings.data, needs_reply=False):
            place = user_path(part.source.name).resolve()
            if out.is_relative_to(place) or fnmatch(str(out), str(place)):
                raise InputError(f"out would be read as part of {part.source.key}. Choose another.")
        digest, rows = hashlib.blake2b(digest_size=8), 0
        for task in inputs.stream():
            rows += 1
            inputs.scoring.see(task)
            content = [task.messages, task.tools, task.columns]
            digest.update(json.dumps(content, skipkeys=True, default=str).encode())
        inputs.scoring.conclude()
        for note in inputs.notes:
            self.display.say(note)

        checksum = {"the checksum of data.train": digest.hexdigest()}
        if self.output.lacks("readers") and self.output.withdraw("data", checksum):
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
                episodes, fates = self._batch(some)
                held += Counter(fates) + Counter(prompts=len(some))
                faults = [*filter(None, map(_fault, episodes))]
                if faults:
                    self.display.say(f"{len(faults):,} replies failed. The first: {faults[0]}")
                barren = barren + 1 if faults and not {"kept", "low"} & {*fates} else 0
                last = some[-1].position + 1 == total
                stray = self.output.counts and held["prompts"] <= _STRAYS
                if barren >= _PATIENCE or (barren and last and not stray):
                    raise ScoringError("Every reply failed. Once that is mended, run this again.")
                if not barren or last:
                    kept = (e for e, fate in zip(episodes, fates, strict=True) if fate == "kept")
                    self.output.add("".join(map(_line, kept)), held)
                    held, counts = Counter(), self.output.counts
                    self.display.say(
                        f"{counts['prompts']:,}/{total:,} prompts, {counts['kept']:,} replies kept"
                    )

    def _batch(self, tasks: Sequence[Task]) -> tuple[list[Episode], list[str]]:
        """The replies, and what becomes of each."""
        groups = [[Episode(t, n) for n in range(self.settings.sample.group_size)] for t in tasks]
        self.writer.write(episodes := flatten(groups))
        with abandonable():
            self.rewards.assign([[e for e in group if not _flaw(e)] for group in groups], Call())
        return episodes, [_flaw(episode) or self._verdict(episode) for episode in episodes]

    def _verdict(self, episode: Episode) -> str:
        passed = self.passing.verdict(episode) if self.rewards else True
        return "unscored" if passed is None else "kept" if passed else "low"


def _flaw(episode: Episode) -> str | None:
    if "refusal" in episode.extras:
        return "refused"
    if episode.truncated:
        return "truncated"
    answer = split_thinking(episode.text)[1]
    if answer is None or not (answer.strip() or "tool_calls" in episode.extras):
        return "empty"
    return None


def _fault(episode: Episode) -> str | None:
    """What went wrong with the server or a reward, as against with the reply."""
    faults = [f"the reward {k}: {s.feedback}" for k, s in episode.scores.items() if s.crashed]
    fault = episode.extras.get("refusal") or next(iter(faults), None)
    return f"{episode.task.origin}: {fault}" if fault else None


def _line(episode: Episode) -> str:
    task = episode.task
    reply = {"role": "assistant", "content": episode.text, **episode.extras}
    added = {"tools": task.tools, "data_source": task.source, "reward": episode.reward}
    # A verdict on the row's own reply says nothing of the new one.
    replaced = {*_REPLACED, *(row_weights(task.columns) if task.reply else ())}
    return json_line(
        {"messages": [*task.messages, reply]}
        | {name: value for name, value in task.columns.items() if name not in replaced}
        | {name: value for name, value in added.items() if value is not None}
    )
