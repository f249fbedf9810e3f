"""The examples of other packages' environments. None of the packages is in the `dev` extra."""

import os
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import acting

EXAMPLES = Path(__file__).parents[3] / "examples"


def needs(module, package):
    return pytest.mark.skipif(not find_spec(module), reason=f"{package} is not installed")


def played(out, game, lines, **changes):
    overrides = {"rewards": None, "data.train": None, "env.gym": f"{EXAMPLES}/{game}"}
    return acting.played(out, lines, **overrides | changes)


@pytest.mark.parametrize(
    ("game", "form", "most"),
    [
        pytest.param("gem_game.py:game", "\\boxed{%d}", 10, marks=needs("gem", "gem-llm")),
        pytest.param("textarena_game.py:Game", "[%d]", 20, marks=needs("textarena", "textarena")),
    ],
)
def test_a_player_that_follows_the_hints_wins(tmp_path, game, form, most):
    def lines(episode):
        if episode.sample == 2:
            return "No idea."
        low, high = 1, most
        for turn in (turn for turn in episode.turns if turn.by_policy):
            guess, higher = (low + high) // 2, "higher" in turn.response[0]["content"]
            low, high = (guess + 1, high) if higher else (low, guess - 1)
        return form % ((low + high) // 2)

    episodes, row = played(tmp_path, game, lines, **{"sample.group_size": 3})
    assert [episode.reward >= 1 for episode in episodes] == [True, True, False] * 2
    assert episodes[0].messages == episodes[1].messages  # a group has one number to find
    assert row["grad_norm"] > 0


@needs("openenv", "openenv")
def test_openenv_serves_a_step(tmp_path, monkeypatch):
    # With no PATH it leaves out `uv lock`, which needs the network.
    command = [sys.executable, "-m", "openenv.cli", "init", "echo"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": ""}, check=True)
    app = tmp_path / "echo/server/app.py"
    app.write_text(app.read_text().replace("max_concurrent_envs=1", "max_concurrent_envs=8"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("OPENENV_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        number = listener.fileno()
        command = [sys.executable, "-m", "uvicorn", "echo.server.app:app", "--fd", str(number)]
        server = subprocess.Popen(command, cwd=tmp_path, pass_fds=[number])
    try:
        overrides = {"env.max_turns": 2}
        game = "openenv_game.py:Game"
        episodes, row = played(tmp_path / "run", game, lambda e: "ab" * (e.sample + 1), **overrides)
    finally:
        server.kill()
        server.wait()
    assert [episode.reward for episode in episodes] == pytest.approx([0.4, 0.8] * 2)
    assert [message["content"] for message in episodes[0].messages[-3:]] == ["ab"] * 3
    assert row["grad_norm"] > 0
