"""From `env.tools` to tools."""

from contextlib import ExitStack
from typing import Any

from etude.config.tables import EnvSettings
from etude.rollouts.naming import user_object
from etude.rollouts.tools.tool import Tool


def load_tools(settings: EnvSettings, cleanup: ExitStack) -> list[Tool]:
    """Whatever has to be ended with the run goes on `cleanup`."""
    return [tool for given in settings.tools for tool in _tools(given)]


def _tools(given: Any) -> list[Tool]:
    return [Tool.of("env.tools", user_object("env.tools", given))]
