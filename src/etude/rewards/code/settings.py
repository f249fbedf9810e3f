"""The sandbox's options, and the `code` reward's."""

import shlex
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from etude.config.section import Section, Text


class SandboxSettings(Section):
    key: ClassVar[str]  # where the user sets these, for messages

    timeout: float = Field(5.0, gt=0, le=3600)
    """Seconds for each test, and for loading the code. Queueing and start-up do not count."""
    memory: int = Field(1024, ge=64, le=2**20)
    """MB of address space."""
    max_output: int = Field(16, ge=1, le=1024)
    """MB, for each of printed output, a returned value and temporary files."""
    workers: int | None = Field(None, ge=1)
    """Sandboxes at once, in each process. Default: the cores, up to 8."""
    sandbox: Literal["bubblewrap", "none"] | list[Text] = "bubblewrap"
    """Or a command of your own. With `none`, the code can read your files and use your network."""
    python: Text | None = None
    """Outside bubblewrap, the interpreter: 3.11 or later. Default: etude's own."""
    packages: list[Text] = []
    """Under bubblewrap, the installed packages that code and tests may import, such as `numpy`.
    Name their dependencies too."""

    @field_validator("sandbox", mode="before")
    @classmethod
    def _command(cls, value: Any) -> Any:
        if isinstance(value, str) and value not in ("bubblewrap", "none"):
            value = shlex.split(value)
        if not value:
            raise ValueError(f"{cls.key}.sandbox is 'bubblewrap', a command, or 'none'")
        return value

    def unused(self) -> dict[str, str]:
        if self.sandbox == "bubblewrap":
            return {"python": "bubblewrap runs the Python that runs etude"}
        return {"packages": "outside bubblewrap, the code has all the packages of its Python"}


class CodeSettings(SandboxSettings):
    key = "rewards.code"

    partial: bool = False
    """Score the share of tests passed."""
    hidden: float = Field(0, ge=0)
    """Hide this many of a row's last visible tests, or this fraction if below 1. The first stays
    visible."""
    train_on: Literal["all", "visible"] = "all"
    """The tests that make the score."""
    tolerance: float = Field(1e-6, ge=0, lt=1)
    """Relative or absolute, for decimal numbers in expected outputs; not for asserts."""

    @field_validator("hidden")
    @classmethod
    def _fraction_or_count(cls, value: float) -> float:
        if value > 1 and value % 1:
            raise ValueError(
                "rewards.code.hidden is a fraction below 1, or a whole number of tests"
            )
        return value
