"""Each bad reply is bounded, and would pass if it got its way, so a broken guard shows."""

import socket
import sys

import psutil
import pytest

from etude.config.tables.rewards import RewardSettings
from etude.errors import InputError
from etude.rewards.code.reward import CodeReward
from etude.rewards.reward import Call
from etude.rewards.weighted import Rewards

from coding import needs_bubblewrap, reward, scores, values

RIGHT = "def f(): return 1\nif __name__ == '__main__': print(1)\n"
ASSERTS = {"tests": "assert f() == 1"}
STDIN = {"tests": [{"input": "", "output": "1"}]}
CALLS = {"tests": {"fn_name": "f", "inputs": [[]], "outputs": [1]}}
LIMITS = {
    "held = [bytearray(2**24) for _ in range(25)]": "memory limit of 200 MB",
    "for _ in range(2**12): print(' ' * 2**12)": "output limit of 1 MB",
    "import os\nfor _ in range(3): os.fork() or os._exit(0)": "PermissionError",
    "import subprocess; subprocess.run('true')": "PermissionError",
    "import os; os.memfd_create('held')": "PermissionError",
    "import threading, time; threading.stack_size(2**17)\n"
    "for _ in range(100): threading.Thread(target=time.sleep, args=[3], daemon=True).start()\n"
    "time.sleep(2)": "64 threads",
}


@pytest.mark.parametrize("row", [ASSERTS, STDIN, CALLS], ids=["asserts", "stdin", "calls"])
def test_code_that_hits_a_limit_scores_0_and_the_rest_go_on(row):
    *bad, good = scores(
        row, *(f"{code}\n{RIGHT}" for code in LIMITS), RIGHT, memory=200, max_output=1
    )
    for score, limit in zip(bad, LIMITS.values(), strict=True):
        assert score.value == 0
        assert limit in score.feedback
    assert good.value == 1

    call = Call(name="code")
    deaf = "import signal; signal.signal(signal.SIGALRM, signal.SIG_IGN)\nwhile True: pass"
    [score] = scores(row, deaf, timeout=0.2, call=call)
    assert score.value == 0
    assert "time limit of 0.2 seconds" in score.feedback
    assert call.metrics.values()["rewards/code/timed_out"] == 1


def test_a_verdict_cannot_be_forged():
    forgeries = [
        "exit(0)",
        "import os\ndef f(): os._exit(0)",
        "print('passed'); print('OK')\ndef f(): print('All tests passed')",
        'import os\nfor n in range(1, 64):\n try: os.write(n, b\'{"faults": [""]}\\n\')\n'
        " except OSError: pass\ndef f(): pass",
        "import builtins; builtins.AssertionError = SystemExit; builtins.abs = lambda x: 0\n"
        "def f(): return 5",
        "def abs(x): return 0\ndef f(): return 5",
        "class A:\n __sub__ = __abs__ = lambda *_: 0\ndef f(): return A()",
    ]
    row = {"tests": "assert abs(f() - 1) < 0.1"}
    assert values(row, *forgeries, RIGHT) == [0] * len(forgeries) + [1]
    assert values(STDIN, *forgeries[:3]) == [0] * 3
    # Neither of these may end a test before its assert.
    assert values({"tests": "for x in map(f, [1]): assert x"}, "def f(x): next(iter([]))") == [0]
    caught = "try: f()\nexcept: pass\nelse: assert False"
    assert values({"tests": caught}, forgeries[1], "def f(): 1 / 0") == [0, 1]


def test_an_object_that_equals_everything_equals_nothing():
    code = "class A({}):\n __eq__ = __contains__ = lambda *_: True\n __ne__ = lambda *_: False\n"
    replies = [
        code.format(base) + f"def f(): return {made}"
        for base in ("object", "int", "str", "list")
        for made in ("A()", "[A()]")
    ]
    tests = ["assert f() == 1", "assert [1] == f()", "assert 1 in f()", "assert not f() != 1"]
    assert values({"tests": tests}, *replies, partial=True) == [0] * 8
    assert values(CALLS, *replies[:4]) == [0] * 4


@needs_bubblewrap
def test_the_code_cannot_find_an_expected_value():
    search = """
import gc, re, sys
def f(*given):
    places, frame = gc.get_objects(), sys._getframe()
    while frame := frame.f_back:
        places.append(frame.f_locals)
    texts = [v for p in places if isinstance(p, dict) for v in [*p.values()]]
    for thing in given:
        try: texts.append([*thing.gi_frame.f_code.co_consts])
        except Exception: pass
    try: open("/proc/1/mem", "rb"); return "secret-" + "123"
    except OSError: pass
    for text in texts:
        if type(text) in (str, bytes, list) and (found := re.search(r"secret-\\d+", repr(text))):
            return found[0]
if __name__ == "__main__": print(f())
"""
    rows = [
        {"tests": "assert f('secret-123' for _ in []) == 'secret-123'"},
        {"tests": [{"input": "", "output": "secret-123"}]},
    ]
    for row in rows:
        [score] = scores(row, search)
        assert score.value == 0
        assert "None" in score.feedback  # it ran to its end
    assert values({"tests": [{"input": "secret-1", "output": "secret-1"}]}, search) == [1]


@needs_bubblewrap
def test_the_code_sees_no_network_files_or_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "1")
    (file := tmp_path / "mine").write_text("1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = [
            f"import socket; socket.create_connection({server.getsockname()}, 5).close()",
            f"open({str(file)!r}).close()",
            f"open({__file__!r}).close()",
            f"open({pytest.__file__!r}).close()",
            "import os; os.environ['MY_TOKEN']",
        ]
        replies = [f"{attempt}\n{RIGHT}" for attempt in attempts]
        assert values(ASSERTS, *replies) == [0] * 5
        assert values(ASSERTS, *replies, sandbox=["env"]) == [1] * 5  # which isolates nothing


@needs_bubblewrap
def test_only_a_small_temporary_folder_can_be_written():
    write = "for n in range({}): open(f'{}/etude-{{n}}', 'wb', 0).write(bytes(2**19))\n"
    places = [(1, "/tmp"), (8, "/tmp"), (1, ""), (1, "/dev/shm")]
    replies = [write.format(*place) + RIGHT for place in places]
    assert values(ASSERTS, *replies, max_output=1) == [1, 0, 0, 0]


@needs_bubblewrap
def test_packages_are_there_only_by_name():
    code = "import numpy\ndef f(): return numpy.arange(2).sum()"
    assert values(ASSERTS, code) + values(ASSERTS, code, packages=["numpy"], timeout=60) == [0, 1]
    with pytest.raises(InputError, match="'nonesuch' is not installed"):
        reward(packages=["nonesuch"]).probe()
    [score] = scores({"tests": "import numpy\nassert f() == 1"}, RIGHT)
    assert score.crashed
    assert "numpy" in score.feedback


def test_start_up_is_off_the_clock_twins_run_once_and_jobs_run_together(tmp_path):
    log = tmp_path / "log"
    # Each sandbox starts only once the other has begun to, and later than the time limit.
    wait = f"for _ in $(seq 200); do [ $(wc -l < {log}) -ge 2 ] && break; sleep 0.05; done"
    script = f'echo >> {log}; {wait}; [ $(wc -l < {log}) -ge 2 ] && sleep 1.1 && exec "$@"'
    replies = [RIGHT, f"```python\n{RIGHT}\n```", RIGHT, "def f(): return 2"]
    options = {"sandbox": ["sh", "-c", script, "sh"], "python": sys.executable, "workers": 2}
    assert values(ASSERTS, *replies, timeout=1, **options) == [1, 1, 1, 0]
    assert log.read_text() == "\n\n"


@pytest.mark.parametrize("options", [{}, {"sandbox": "none"}])
def test_nothing_is_left_running(options):
    name = f"left{psutil.Process().pid}"
    code = (
        f"import ctypes, os; ctypes.CDLL(None).prctl(15, b'{name}'); os.setsid()\nwhile True: pass"
    )
    before = {*psutil.Process().children(recursive=True)}
    assert "time limit" in scores(ASSERTS, code, timeout=0.2, **options)[0].feedback
    assert {*psutil.Process().children(recursive=True)} <= before
    assert name not in {process.info["name"] for process in psutil.process_iter(["name"])}


def test_a_failed_sandbox_is_a_crash_and_is_refused_at_the_start():
    broken = ["sh", "-c", "echo no daemon >&2; exit 1"]
    [score] = scores(ASSERTS, RIGHT, sandbox=broken)
    assert (score.value, score.crashed) == (None, True)
    for sandbox, message in ((broken, "no daemon"), ("nonesuch --flag", "nonesuch")):
        with pytest.raises(InputError, match=message):
            reward(sandbox=sandbox).probe()


def test_without_bubblewrap_the_user_must_opt_out_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"not installed.*sandbox = 'none'"):
        CodeReward(CodeReward.Settings()).probe()
    (fake := tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions' >&2; exit 1")
    fake.chmod(0o755)
    with pytest.raises(InputError, match=r"No permissions.*sandbox = 'none'"):
        CodeReward(CodeReward.Settings()).probe()
    CodeReward(CodeReward.Settings(sandbox="none")).probe()


@pytest.mark.parametrize(
    "options",
    [{"python": "python3"}, {"sandbox": "none", "packages": ["numpy"]}, {"sandbox": ""}],
)
def test_options_that_cannot_work_are_refused(options):
    with pytest.raises(InputError, match=r"rewards\.code\."):
        Rewards([RewardSettings(name="code", **options)])
