"""The built-in `python` tool: each call is a fresh process in the code reward's sandbox."""

import threading
from dataclasses import replace
from typing import Any

from etude.errors import InputError
from etude.rewards.code.running import SLACK
from etude.rewards.code.sandbox import Sandbox, SandboxError, Tester, refusal
from etude.rewards.code.settings import SandboxSettings
from etude.rollouts.env.conversation import Crash
from etude.rollouts.tools.tool import Tool
from etude.system.threads import TimedOut, default_threads, map_on_threads


class PythonSettings(SandboxSettings):
    key = "env.tools.python"


class PythonTool:
    def __init__(self, settings: PythonSettings, limit: float) -> None:
        """`limit` is `env.timeout`. Raises InputError if code cannot be run here."""
        self._settings = settings = settings.with_defaults(timeout=limit)
        if settings.timeout > limit:
            raise InputError(
                f"{settings.key}.timeout is over env.timeout, {limit:g}. Raise env.timeout."
            )
        self._slots = threading.Semaphore(settings.workers or default_threads())
        self._running: set[Tester] = set()
        self._closed = False
        try:
            self._sandbox = Sandbox(settings)
            trial = self._run("".join(f"import {name}\n" for name in settings.packages))
        except OSError as error:
            raise refusal(settings, f"The sandbox failed: {error}", started=False) from None
        if "fault" in trial:
            raise refusal(settings, trial["fault"], started=True)

    def tools(self) -> list[Tool]:
        tool = replace(Tool.of("env.tools", self.python), limits_itself=True)
        if self._settings.sandbox == "bubblewrap":
            offered = ", ".join(["the standard library", *self._settings.packages])
            tool.schema["function"]["description"] += f" It can import: {offered}."
        return [tool]

    def python(self, code: str) -> str:
        """Run Python code and return what it prints. Nothing is kept between calls.

        Args:
            code: The program.
        """
        if not isinstance(code, str):
            raise TypeError("code must be a string")
        try:
            with self._slots:  # on a thread that keeps a scheduler's signals from the sandbox
                [reply] = map_on_threads(self._run, [code], 1)
        except OSError as error:
            raise Crash(f"the python tool's sandbox failed: {str(error).rstrip('.')}") from None
        printed = str(reply.get("output", "")).rstrip()
        if "fault" not in reply:
            return printed or "(no output)"
        kind = TimedOut if reply["timed_out"] else RuntimeError
        raise kind(f"{printed}\n{reply['fault']}" if printed else reply["fault"])

    def _run(self, code: str) -> dict[str, Any]:
        self._refuse_if_closed()
        job = {"kind": "stdin", "cell": True, "readings": [code], "preamble": ""}
        with self._sandbox.started(job) as tester:
            self._running.add(tester)
            try:
                self._refuse_if_closed()  # in case `close` came while it started
                return tester.ask({"input": ""}, self._settings.timeout + SLACK)
            except TimeoutError:
                return {"fault": "It ran over the time limit.", "timed_out": True}
            finally:
                self._running.discard(tester)

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise SandboxError("the run has ended")

    def close(self) -> None:
        self._closed = True
        for tester in self._running.copy():
            tester.kill()
