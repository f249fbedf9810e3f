"""A stop throws the main thread out of scoring. Nothing that was under way may hold it up."""

import subprocess
import sys
import threading

from serving import serve

PROGRAM = """
import asyncio, os, signal, sys, threading, time
from contextlib import closing
from etude.episode import Episode, Task
from etude.rewards.reward import Call
from etude.rewards.weighted import Rewards
from etude.config.tables.rewards import RewardSettings

class Stop(BaseException):
    pass

def stop(*_):
    raise Stop

def stalls(completions):
    time.sleep(1000)

async def waits(completions):
    await asyncio.to_thread(time.sleep, 1000)

def stop_when_told():
    sys.stdin.readline()
    os.kill(os.getpid(), signal.SIGTERM)

signal.signal(signal.SIGTERM, stop)
threading.Thread(target=stop_when_told, daemon=True).start()
entries = [
    {"name": "math", "timeout": 1000},
    {"name": "code", "timeout": 100, "sandbox": "none", "workers": 1},
    waits,
    {"function": stalls, "thread": True},
    {"name": "judge", "url": sys.argv[1], "model": "slow", "timeout": 1000},
]
task = Task("Q", answer="1", columns={"tests": "assert f()"})
code = "import os, time\\nwhile os.path.exists(%r): time.sleep(0.1)" % sys.argv[2]
text = "```python\\n%s\\n```\\n\\\\boxed{9^{9^{9^{9}}}}" % code
with closing(Rewards([*map(RewardSettings.model_validate, entries)])) as rewards:
    try:
        rewards.review(rewards.score([[Episode(task, text=text)]], Call()))
    except Stop:
        print("stopped")
print("closed", "torch" in sys.modules)
"""


def test_scoring_closing_and_the_exit_do_not_wait_for_stalled_rewards(tmp_path):
    asked, over, seen = threading.Event(), threading.Event(), []
    (running := tmp_path / "running").touch()

    def stall(path, *_):
        seen.append(path)
        asked.set()
        over.wait()
        return 500, ""

    with serve(stall) as url:
        command = [sys.executable, "-c", PROGRAM, url, running]
        with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as process:
            try:
                assert asked.wait(60)
                assert process.communicate("\n", timeout=60)[0] == "stopped\nclosed False\n"
            finally:
                process.kill()
                running.unlink()
                over.set()
    assert (process.returncode, len(seen)) == (0, 1)
