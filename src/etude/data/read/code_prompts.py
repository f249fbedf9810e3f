"""What a programming problem's prompt must add, for its tests to be passable at all."""

import ast
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from warnings import catch_warnings

from etude.data.read.cells import decoded

Column = Callable[[str], Any]  # a row's value by name, or None

_FUNCTION = re.compile(r'"fn_name"\s*:\s*"(\w+)"')  # the tests may be too long to parse for it


def _texts(value: Any) -> list[str]:
    value = decoded(value)
    items = value if isinstance(value, list) else [value]
    return [text.strip() for text in items if isinstance(text, str) and text.strip()]


def setup_code(column: Column) -> str:
    """What MBPP runs before its tests."""
    return "\n".join(_texts(column("test_imports")) + _texts(column("test_setup_code")))


def full_prompt(problem: str, name: str, column: Column) -> str:
    """The problem with its first test or its starter code. `name` is the problem's column."""
    if tests := _texts(column("test_list")):
        if (first := _first_test(tests[0])) in problem:
            return problem
        example = _fenced(f"{setup_code(column)}\n{first}")
        return f"{problem}\n\nYour code should pass this test:\n{example}"
    cases = column("input_output") or column("public_test_cases")
    if cases is None or name == "prompt":  # a `prompt` is taken to be complete
        return problem
    if starter := _texts(column("starter_code")):
        return f"{problem}\n\nComplete this Python code:\n{_fenced(starter[0])}"
    named = _FUNCTION.search(cases) if isinstance(cases, str) else None
    if function := named[1] if named else isinstance(cases, dict) and cases.get("fn_name"):
        return f"{problem}\n\nWrite a Python function named `{function}`."
    return f"{problem}\n\nWrite a Python program that reads standard input and prints the answer."


def solution(column: Column) -> str | None:
    """The reference solution, as a reply."""
    if column("test_list") is not None:
        return next(iter(_texts(column("code"))), None)
    if column("input_output") is not None:
        return next(iter(_texts(column("solutions"))), None)
    body = column("canonical_solution")
    return body if isinstance(body, str) and body.strip() else None  # with its indentation


def _first_test(source: str) -> str:
    """Up to its first assert, the only one that the code reward never hides."""
    with suppress(SyntaxError, ValueError, RecursionError), catch_warnings(action="ignore"):
        for statement in ast.parse(source).body:
            if any(isinstance(node, ast.Assert) for node in ast.walk(statement)):
                return "\n".join(source.split("\n")[: statement.end_lineno])
    return source


def _fenced(code: str) -> str:
    return "```python\n" + code.strip().replace("\r\n", "\n") + "\n```"
