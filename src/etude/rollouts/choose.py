"""The rollout that `[env]` asks for."""

from etude.config.tables.env import EnvSettings
from etude.data.chat.template import Template
from etude.rollouts.env.rollout import EnvRollout
from etude.rollouts.rollout import Rollout


def rollout_of(settings: EnvSettings, template: Template) -> Rollout:
    """Build the rollout, which the caller must close."""
    if settings.agent is not None:
        from etude.rollouts.agent.rollout import AgentRollout  # FastAPI is slow to import

        return AgentRollout(settings, template)
    return EnvRollout(settings, template) if settings.active else Rollout()
