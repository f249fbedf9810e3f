"""Play episodes side by side in one session of the sampler, each as fast as it can go."""

import re
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

from etude.data.chat.replies import THINK_CLOSE, THINK_OPEN
from etude.data.chat.template import Template
from etude.engine import ranks
from etude.engine.decode.draw import Sampling
from etude.engine.decode.session import Sampler
from etude.episode import Episode, Group, Task
from etude.rollouts.rollout import Rollout, Speak

_THINK_TAG = re.compile(f"{THINK_OPEN}|{THINK_CLOSE}")


@dataclass
class Player:
    sampler: Sampler
    template: Template
    rollout: Rollout = field(default_factory=Rollout)

    def play(
        self, episodes: Sequence[Episode], sampling: Sampling, rollout: Rollout | None = None
    ) -> None:
        """A collective, however many turns each rank's episodes take."""
        waiting: dict[Future[Any], Episode] = {}
        with ranks.together(), self.sampler.session(sampling) as session, ExitStack() as stack:
            script = (rollout or self.rollout).script
            scripts = {e: stack.enter_context(closing(script(e))) for e in episodes}

            def resume(episode: Episode) -> None:
                match next(scripts[episode], None):
                    case Speak(limit):
                        session.submit(episode, limit)
                    case Future() as future:
                        waiting[future] = episode
                    case None:
                        session.release(episode)

            for episode in episodes:
                resume(episode)
            while session.busy or waiting:
                for episode in session.advance(waiting):
                    episode.text = reply_text(self.template, episode)
                    resume(episode)
                for future in [future for future in waiting if future.done()]:
                    resume(waiting.pop(future))


def unplayed(tasks: Sequence[Task], size: int) -> list[Group]:
    return [[Episode(task, sample) for sample in range(size)] for task in tasks]


def reply_text(template: Template, episode: Episode) -> str:
    """What the policy has written since it was last spoken to: all that a verifier may credit."""
    text, gap, bare = episode.task.opening, "", replace(episode.task, opening="")
    for turn in episode.turns:
        ids = episode.completion_ids[turn.tokens.start : turn.tokens.stop]
        if turn.by_policy:
            text += gap + template.decode(bare, ids)
            gap = "\n" * (ids[-1] in template.stop_ids)
        elif turn.messages:
            text, gap = turn.opening, ""
        else:  # a method may end the thinking itself, and the answer must still follow it
            text += "".join(_THINK_TAG.findall(template.decode(bare, ids)))
    return text
