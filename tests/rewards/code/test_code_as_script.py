"""A right program may count on all that it has when Python runs it from a file."""

import pytest

from coding import needs_bubblewrap, scores

HABITS = [
    "import os; os.chdir(os.path.dirname(__file__))",
    "assert 'needle' in open(__file__).read()",
    "import sys; assert 'needle' in open(sys.argv[0]).read() and len(sys.argv) == 1",
    "import inspect\nclass A: pass\nassert inspect.getsource(A) == 'class A: pass\\n'",
    "import inspect\ndef g(): pass\nassert inspect.getsource(g) == 'def g(): pass\\n'",
    "import sys; assert sys.modules[__name__].__file__ == __file__",
    "__builtins__.len('')",
    "import os, sys; assert os.path.samefile(sys.path[0], os.path.dirname(__file__))",
]
READS = [
    "open(0).read()",
    "open('/dev/stdin').read()",
    "sys.stdin.buffer.read()",
    "os.read(0, os.fstat(0).st_size)",
    "next(fileinput.input())",
]
ROWS = {
    "stdin": {"tests": [{"input": "2\n", "output": "4"}, {"input": "3\n", "output": "6"}]},
    "asserts": {"tests": "assert f(2) == 4"},
    "calls": {"tests": {"fn_name": "f", "inputs": [[2]], "outputs": [4]}},
}


@pytest.mark.parametrize("kind", ROWS)
def test_a_program_may_look_at_itself(kind):
    end = "def f(n): return 2 * n\nif __name__ == '__main__': print(f(int(input())))"
    found = scores(ROWS[kind], *(f"```python\n{habit}\n{end}\n```" for habit in HABITS))
    assert [(score.value, score.feedback) for score in found] == [(1, "")] * len(HABITS)


def test_a_program_may_read_its_input_in_any_way():
    replies = [f"import fileinput, os, sys\nprint(2 * int({read}))" for read in READS]
    found = scores(ROWS["stdin"], *replies)
    assert [(score.value, score.feedback) for score in found] == [(1, "")] * len(READS)


@needs_bubblewrap
def test_the_tests_import_no_file_that_the_code_wrote():
    row = {"tests": "import statistics\nassert f() == statistics.mean([1, 3])"}
    reply = "open('statistics.py', 'w').write('mean = lambda _: 7')\ndef f(): return 7"
    assert "Expected 2, but got 7" in scores(row, reply)[0].feedback
