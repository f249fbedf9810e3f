"""Run processes in turns of a second or so, each with a clock that stops between its turns.

A shared machine's speed drifts by a third within minutes, which would swamp a comparison of runs
made one after the other. Taking turns, both meet the same machine.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil

_VARIABLE = "BENCHMARK_PAUSED_FILE"
_ENVIRONMENT = dict(os.environ)  # before importing etude adds to it, as that is not the peer's


def use_own_clock():
    """In a process started by `take_turns`, make `time.perf_counter` leave out the pauses."""
    if path := os.environ.get(_VARIABLE):
        paused, real = np.memmap(path, np.float64, "r"), time.perf_counter
        time.perf_counter = lambda: real() - float(paused[0])


class _Player:
    def __init__(self, command, folder):
        self.paused = np.memmap(folder / "paused", np.float64, "w+", shape=1)
        self.log = folder / "log"
        with self.log.open("wb") as log:
            environment = _ENVIRONMENT | {_VARIABLE: str(folder / "paused")}
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        self.pause()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        self.since = time.perf_counter()

    def play(self, seconds):
        self.paused[0] += time.perf_counter() - self.since
        self.process.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        self.pause()


def take_turns(commands, seconds, patient=False):
    """Run each command for its number of seconds in turn, to the end. Returns their outputs.

    If `patient`, a turn starts only once nothing else is using the machine.
    """
    with ExitStack() as stack:
        players = []
        for command in commands:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            players.append(_Player(command, folder))
            stack.callback(players[-1].process.kill)
        while any(player.process.poll() is None for player in players):
            for player, turn in zip(players, seconds, strict=True):
                while patient and psutil.cpu_percent(0.1) > 30:
                    time.sleep(0.5)
                player.play(turn)
                if player.process.returncode:
                    sys.exit(player.log.read_text())
        return [player.log.read_text() for player in players]
