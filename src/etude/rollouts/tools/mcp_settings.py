"""An MCP server's table in `env.tools`. It is stored with the run, so secrets are `${NAMES}`."""

import re
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from pydantic import Field, field_validator, model_validator

from etude.config.section import Section, Text
from etude.config.variables import VARIABLE
from etude.hiding import is_secret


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
        for name, value in self._named():
            # Word by word, as a header's key may follow a scheme such as `Bearer`.
            found = any(is_secret(name, word) for word in value.split())
            named = value and name.lower().endswith(("key", "token", "auth"))  # however short
            if (found or named) and not VARIABLE.search(value):
                raise ValueError(
                    f"env.tools: an MCP server's '{name}' would be stored with the run. Put it in "
                    "an environment variable, and write ${NAME} in its place"
                )
        return self

    def unused(self) -> dict[str, str]:
        if isinstance(self.mcp, str):
            return {"env": "etude does not start a server that has a URL"}
        return {"headers": "a command is not reached over HTTP"}

    def _named(self) -> list[tuple[str, str]]:
        """List the variables, headers, URL parameters and options, as names with their values."""
        found = [*self.env.items(), *self.headers.items()]
        if isinstance(self.mcp, str):
            url = urlsplit(self.mcp)
            return [*found, ("password", url.password or ""), *parse_qsl(url.query)]
        for word, after in zip(self.mcp, [*self.mcp[1:], "-"], strict=True):
            name, _, value = word.partition("=")
            if name.startswith("--no-"):
                name = ""
            elif word.startswith("--") and not value and not after.startswith("-"):
                value = after
            found.append((name, value))
        return found
