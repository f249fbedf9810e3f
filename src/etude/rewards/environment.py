"""The score that an episode's environment or agent gave it as it was played."""

from etude.config.section import Section
from etude.episode import Episode, Score
from etude.rewards.reward import Rule


class EnvReward(Rule):
    Settings = Section

    def __init__(self, settings: Section) -> None:
        pass

    def rate(self, episode: Episode) -> Score:
        return episode.outcome
