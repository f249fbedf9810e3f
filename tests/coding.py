"""Score replies with the code reward."""

import shutil
import subprocess

import pytest

from etude.episode import Episode, Task
from etude.rewards.code.reward import CodeReward
from etude.rewards.reward import Call

# Asked of bubblewrap itself, so that a fault in etude's command fails tests and skips none.
WORKS = bool(shutil.which("bwrap")) and not subprocess.call(
    ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"],
    stderr=subprocess.DEVNULL,
)
needs_bubblewrap = pytest.mark.skipif(not WORKS, reason="bubblewrap cannot run here")


def reward(**options):
    """Without bubblewrap, tests that are not about isolation run unprotected."""
    return CodeReward(CodeReward.Settings(**({} if WORKS else {"sandbox": "none"}) | options))


def scores(row, *replies, call=None, **options):
    task = Task("", columns=row)
    return reward(**options).score([[Episode(task, text=r) for r in replies]], call or Call())


def values(row, *replies, **options):
    return [score.value for score in scores(row, *replies, **options)]
