"""The score that an episode's environment or agent gave it as it was played."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from etude.episode import Episode, Group, Score
from etude.rewards.reward import Rule


class EnvReward(Rule):
    reads_turns = True

    def rate(self, episode: Episode) -> Score:
        return episode.interaction.outcome


class Unfinished(Score):
    """The outcome of an episode that a limit ended before its environment had judged it."""


class UnfinishedScores:
    """Keeps a limit from paying better than an ending, on a scale where 0 is not the worst."""

    def __init__(self) -> None:
        self.lowest = 0.0  # in the latest batch that had a finished episode

    def lower(self, episodes: Sequence[Episode], batch: Iterable[Score]) -> None:
        """A group's unfinished episodes go down together, to no more than its worst finished one.

        Where it has none, the `batch` of all ranks' outcomes stands in.
        """
        self.lowest = min(_finished(batch), default=self.lowest)
        groups: dict[int, Group] = defaultdict(list)
        for episode in episodes:
            groups[episode.task.position].append(episode)
        for group in groups.values():
            floor = min(_finished(e.interaction.outcome for e in group), default=self.lowest)
            unfinished = [e.interaction for e in group if is_unfinished(e)]
            cut = [(each, v) for each in unfinished if (v := each.outcome.value) is not None]
            if (best := max((value for _, value in cut), default=floor)) > floor:
                for each, value in cut:
                    each.outcome = replace(each.outcome, value=floor + (value - best))


def _finished(outcomes: Iterable[Score]) -> list[float]:
    return [s.value for s in outcomes if s.value is not None and not isinstance(s, Unfinished)]


def is_unfinished(episode: Episode) -> bool:
    return isinstance(episode.interaction.outcome, Unfinished)


def cap_unfinished(group: Group) -> None:
    """Keep the other rewards from lifting an unfinished episode above a finished one."""
    finished = [e.reward for e in group if e.reward is not None and not is_unfinished(e)]
    for episode in filter(is_unfinished, group):
        if episode.reward is not None:
            episode.reward = min([episode.reward, *finished])
