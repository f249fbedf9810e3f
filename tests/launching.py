"""Run a test file as the program of several gloo ranks."""

import subprocess
import sys
from pathlib import Path

import pytest


def start(program, size, folder):
    """Each rank gets its number, the size and the folder as arguments."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        commands = [[sys.executable, program, str(n), str(size), folder] for n in range(size)]
        processes = [subprocess.Popen(command) for command in commands]
    try:
        assert [process.wait(timeout=900) for process in processes] == [0] * size
    finally:
        for process in processes:
            process.kill()
