"""What was released keeps working. These tests use only what is public, so they never change."""

import shlex
from importlib.metadata import entry_points

import pytest
from typer.testing import CliRunner


@pytest.fixture(scope="session")
def command():
    """Runs `etude WORDS` in this process, and requires an exit status."""
    app = entry_points(group="console_scripts")["etude"].load()

    def run(*words, status=0):
        words = shlex.split(words[0]) + [str(word) for word in words[1:]]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
