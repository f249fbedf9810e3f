"""An MCP server's table in `env.tools`. It is stored with the run, so secrets are `${NAMES}`."""

import re
from typing import Any

from pydantic import Field, field_validator, model_validator

from etude.config.section import Section, Text, leaves
from etude.config.variables import VARIABLE, storable


class McpSettings(Section):
    mcp: Text | list[Text]
    """A URL, or a command as a list."""
    env: dict[str, str] = {}
    """Environment variables for the command."""
    headers: dict[str, str] = {}
    """HTTP headers for the URL."""
    only: list[Text] | None = Field(None, min_length=1)
    """The tools to offer. Default: all."""

    @field_validator("mcp", mode="before")
    @classmethod
    def _url_or_command(cls, given: Any) -> Any:
        if not given or (isinstance(given, str) and not re.match(r"https?://[^/]|\$\{", given)):
            raise ValueError(
                'env.tools: mcp is a URL, such as "http://localhost:8000/mcp", or a command as a '
                'list, such as ["python", "server.py"]'
            )
        return given

    @model_validator(mode="after")
    def _holds_no_secret(self) -> "McpSettings":
        table = self.model_dump()
        stored = dict(leaves(storable(table, "env.tools.1")))
        for name, value in leaves(table):
            named = value and name.lower().endswith(("key", "token", "auth"))  # however short
            if stored[name] != value or (named and not VARIABLE.search(value)):
                raise ValueError(
                    f"env.tools: an MCP server's '{name}' would be stored with the run. Put its "
                    "secret in an environment variable, and write ${NAME} in its place"
                )
        return self

    def unused(self) -> dict[str, str]:
        if isinstance(self.mcp, str):
            return {"env": "etude does not start a server that has a URL"}
        return {"headers": "a command is not reached over HTTP"}
