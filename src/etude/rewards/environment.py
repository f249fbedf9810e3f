"""The score that an episode's environment or agent gave it as it was played."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from etude.episode import Episode, Group, Interaction, Score
from etude.rewards.reward import Rule


class EnvReward(Rule):
    reads_turns = needs_step = True  # as `lower_unfinished` looks at the whole batch

    def rate(self, episode: Episode) -> Score:
        return episode.interaction.outcome


class Unfinished(Score):
    """The outcome of an episode that a limit ended before its environment had judged it."""


def lower_unfinished(episodes: Sequence[Episode], default: float) -> None:
    """Keep a limit from paying better than an ending, on a scale where 0 is not the worst.

    A group's unfinished episodes go down together, to no more than its worst finished one, or to
    `default` if none finished.
    """
    groups: dict[int, list[Interaction]] = defaultdict(list)
    for episode in episodes:
        groups[episode.task.position].append(episode.interaction)
    for group in groups.values():
        floor = worst_finished(group, default)
        unfinished = [each for each in group if isinstance(each.outcome, Unfinished)]
        cut = [(each, v) for each in unfinished if (v := each.outcome.value) is not None]
        if (best := max((value for _, value in cut), default=floor)) > floor:
            for each, value in cut:
                each.outcome = replace(each.outcome, value=floor + (value - best))


def worst_finished(interactions: Iterable[Interaction], default: float) -> float:
    scores = [each.outcome for each in interactions if not isinstance(each.outcome, Unfinished)]
    return min((score.value for score in scores if score.value is not None), default=default)


def cap_unfinished(group: Group) -> None:
    """Keep the other rewards from lifting an unfinished episode above a finished one."""
    unfinished = {e for e in group if isinstance(e.interaction.outcome, Unfinished)}
    finished = [e.reward for e in group if e.reward is not None and e not in unfinished]
    for episode in unfinished:
        if episode.reward is not None:
            episode.reward = min([episode.reward, *finished])
