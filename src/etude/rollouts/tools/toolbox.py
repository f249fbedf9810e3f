"""From `env.tools` to tools."""

from contextlib import ExitStack, closing
from importlib.metadata import version
from typing import Any

from etude.config.section import validated
from etude.config.tables.env import EnvSettings
from etude.config.unused import refuse_unused
from etude.config.variables import expanded
from etude.errors import InputError
from etude.rollouts.env.base import user_object
from etude.rollouts.tools.mcp_settings import McpSettings
from etude.rollouts.tools.python import PythonSettings, PythonTool
from etude.rollouts.tools.tool import Tool


def load_tools(settings: EnvSettings, cleanup: ExitStack) -> list[Tool]:
    """Whatever has to be ended with the run goes on `cleanup`."""
    return [tool for given in settings.tools for tool in _tools(given, settings.timeout, cleanup)]


def _tools(given: Any, limit: float, cleanup: ExitStack) -> list[Tool]:
    if given == "python":
        given = {"name": "python"}
    if not isinstance(given, dict):
        return [Tool.of("env.tools", user_object("env.tools", given))]
    if "mcp" in given:
        server = validated(McpSettings, given, "env.tools")
        refuse_unused(server, "env.tools.")
        found = version("mcp")  # etude's requirements allow an old SDK, because OpenEnv needs one
        if [int(part) for part in found.split(".")[:2]] < [2, 4]:
            raise InputError(
                f"env.tools: an MCP server needs mcp 2.4 or later, and {found} is installed: "
                "pip install -U mcp"
            )
        from etude.rollouts.tools.mcp_client import McpClient  # the SDK is slow to import

        return cleanup.enter_context(closing(McpClient(server, limit))).tools()
    if given.get("name") != "python":
        raise InputError(
            f"env.tools: a table with the keys {', '.join(map(str, given))} is no tool. Write "
            '"my_file.py:function", {name = "python", …} or {mcp = …}.'
        )
    table = expanded({key: value for key, value in given.items() if key != "name"}, "env.tools")
    options = validated(PythonSettings, table, PythonSettings.key)
    refuse_unused(options, f"{PythonSettings.key}.")
    return cleanup.enter_context(closing(PythonTool(options, limit))).tools()
