"""An MCP server's table in `env.tools`. It is stored with the run, so secrets are `${NAMES}`."""

import os
import re
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from pydantic import Field, field_validator, model_validator

from etude.config.section import Section, Text
from etude.errors import InputError

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_SECRET = re.compile(r"(?:key|token|secret|password|passwd|auth|authorization|cookie)$", re.I)
_SHORTEST_SECRET = 6  # to hide a shorter one wherever it occurs would garble the text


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
            if _SECRET.search(name) and value and not _VARIABLE.search(value):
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
        """Every text in the table, with the name that it goes by."""
        found = [*self.env.items(), *self.headers.items()]
        if isinstance(self.mcp, str):
            url = urlsplit(self.mcp)
            return [*found, ("", self.mcp), ("password", url.password or ""), *parse_qsl(url.query)]
        for word, after in zip(self.mcp, [*self.mcp[1:], "-"], strict=True):
            name, _, value = word.partition("=")
            if name.startswith("--no-"):
                name = ""
            elif word.startswith("--") and not value and not after.startswith("-"):
                value = after
            found += [("", word), (name, value)]
        return found

    def hidden(self, text: str, *, surely: bool = False) -> str:
        """With `${NAME}` for each variable's value; with `surely`, only for those that are keys.

        Others, such as a folder, the policy may need to read.
        """
        names = {
            name
            for key, value in self._named()
            for name in _VARIABLE.findall(value)
            if not surely or key in self.headers or _SECRET.search(key) or _SECRET.search(name)
        }
        for name in sorted(names, key=lambda name: -len(os.environ.get(name, ""))):
            if len(value := os.environ.get(name, "").strip()) >= _SHORTEST_SECRET:
                text = text.replace(value, f"${{{name}}}")
        return text


def expanded(text: str) -> str:
    def value(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise InputError(
                f"env.tools: an MCP server needs {found[0]}, which is unset. Export it."
            )
        return os.environ[found[1]].strip()

    return _VARIABLE.sub(value, text)
