"""Run one program against one suite, and say what went wrong."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import starmap, zip_longest
from typing import Any

from etude.rewards.code.inside.wording import clipped
from etude.rewards.code.rows import Case, Suite, parsed
from etude.rewards.code.sandbox import Sandbox, Tester
from etude.rewards.code.settings import CodeSettings

_DECIMAL = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE][-+]))([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Outcome:
    faults: dict[int, str]  # by test; empty text if it passed, and no entry if it was not run
    timed_out: bool = False
    unloaded: str = ""  # why no test could run


def run(
    sandbox: Sandbox, settings: CodeSettings, readings: tuple[str, ...], suite: Suite
) -> Outcome:
    if script := suite.script:
        with sandbox.started(readings, "asserts", preamble=script.preamble) as tester:
            reply = tester.ask(vars(script), steps=len(suite) + 1)  # loading the code is one
        faults = dict(enumerate(reply.get("faults", [])))
        return Outcome(faults, reply["timed_out"], reply.get("fault", ""))
    first = suite.cases[0]
    kind = "calls" if first.function else "stdin"
    with sandbox.started(readings, kind, function=first.function, apps=first.apps) as tester:
        return _run_cases(tester, settings, suite)


def _run_cases(tester: Tester, settings: CodeSettings, suite: Suite) -> Outcome:
    """One at a time, and compared here: no expected output ever enters the sandbox."""
    faults = {}
    for part in (range(suite.visible), range(suite.visible, len(suite))):
        for number in part:
            case = suite.cases[number]
            reply = tester.ask({"input": case.input})
            if "fault" in reply:
                fault = clipped(reply["fault"], 500)
            elif case.function:
                fault = _result_fault(case, reply["output"], suite.wrapped, settings.tolerance)
            else:
                fault = _output_fault(case.output, reply["output"], settings.tolerance)
            faults[number] = fault and f"{_shown(case)}\n{fault}"
            if reply["timed_out"]:
                return Outcome(faults, timed_out=True)
            if fault and not settings.partial:
                break
    return Outcome(faults)


def _shown(case: Case) -> str:
    if case.function:
        return f"{case.function}({clipped(case.input[1:-1])})"
    return f"Input:\n{clipped(case.input.rstrip())}"


def _close(expected: float, actual: float, tolerance: float) -> bool:
    return math.isclose(expected, actual, rel_tol=tolerance, abs_tol=tolerance)


def _output_fault(expected: str, actual: str, tolerance: float) -> str:
    def same(wanted: str, got: str) -> bool:
        if wanted == got or not _DECIMAL.fullmatch(wanted):
            return wanted == got  # integers too: a float cannot tell large ones apart
        try:
            return _close(float(wanted), float(got), tolerance)
        except ValueError:
            return False

    expected, actual = expected.strip(), actual.strip()
    pairs = zip_longest(expected.split("\n"), actual.split("\n"), fillvalue="")
    for number, (wanted, got) in enumerate(pairs, 1):
        if not all(starmap(same, zip_longest(wanted.split(), got.split(), fillvalue=""))):
            fault = f"Expected output:\n{clipped(expected)}\nActual output:\n{clipped(actual)}"
            where = f"\nLine {number} should be {clipped(wanted, 90)!r}, not {clipped(got, 90)!r}."
            return fault + where if "\n" in expected else fault
    return ""


def _result_fault(case: Case, text: str, wrapped: bool, tolerance: float) -> str:
    def same(wanted: Any, got: Any) -> bool:
        if isinstance(wanted, list) and isinstance(got, list):
            return len(wanted) == len(got) and all(map(same, wanted, got))
        if isinstance(wanted, dict) and isinstance(got, dict):
            return wanted.keys() == got.keys() and all(same(wanted[k], got[k]) for k in wanted)
        if isinstance(wanted, float) and isinstance(got, int | float):
            return _close(wanted, got, tolerance)
        return bool(wanted == got)

    expected = parsed(case.output)
    with suppress(ValueError, RecursionError, OverflowError):
        # Far longer text is wrong, and reading it as one integer could take minutes.
        if len(text) < 30 * len(case.output) + 1000:
            actual = parsed(text)
            if same(expected, actual) or (wrapped and same(expected, [actual])):
                return ""
    shown = case.output[1:-1] if wrapped else case.output
    return f"Expected {clipped(shown)}, but got {clipped(text)}."
