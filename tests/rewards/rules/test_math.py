import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from etude.episode import Episode, Task
from etude.rewards.reward import Call
from etude.rewards.rules.math import MathReward, MathSettings
from etude.rewards.rules.math_judge import judge
from etude.system.workers import WorkerPool

# Model-labelled.
CASES = [
    (r"So \boxed{\frac{1}{2}}.", "0.5", 1),
    ("Half of 48 is 24.\n#### 72", "72", 1),
    ("#### 72\nThat took 3 steps.", "72", 1),
    ("#### Step 2\nShe sold 72 clips.", "72", 1),
    ("Answer: 72 clips", "72", 1),
    ("**Answer:** $1,250.\nI checked it 2 times.", "1250", 1),
    ("Answer:\n\\frac{3}{4}", "0.75", 1),
    ("The sum of 55 and 65 is 120.", "120", 1),
    ("55 + 65 = 120", "120", 1),
    ("55 + 65 = 110", "120", 0),
    ("It falls to -3 degrees.", "-3", 1),
    (r"\boxed{18}" + " And so on." * 200, "18", 1),
    (r"\boxed{5}, that is, \boxed{5}", "5", 1),
    (r"$\boxed{2}$ and $\boxed{3}$", "2, 3", 1),
    (r"\boxed{\text{Yes}}", "yes", 1),
    (r"\boxed{2.5 \times 10^{3}}", "2500", 1),
    (r"\boxed{0.00001}", "1e-05", 1),
    ("It is 1234.", "1\xa0234", 1),
    (r"\boxed{12\,000}", "１２０００", 1),
    ("It is 1234.", "1.234E+03", 1),
    (r"\boxed{x = 4}", "4", 1),
    (r"\boxed{2+\sqrt{3}}", r"\sqrt{3}+2", 1),
    ("The answer to 35 + 70 is 105.", "105", 1),
    ("The final answer to $35 + 70$ is: **105**", "105", 1),
    # Ways to be paid without knowing the answer.
    ("The answer to 35 + 70 is 104.", "105", 0),
    ("The answer to 12 / 4 is 5.", "3", 0),
    ("The answer to 35 + 70 is 35 + 70.", "105", 0),
    ("The answer to 35 + 70 is unknown.", "105", 0),
    ("The answer to 35 + 70 is 105 or 106.", "105", 0),
    ("55 + 65", "120", 0),
    ("You ask about 55 + 65", "120", 0),
    (r"\boxed{12 \times 10}", "120", 0),
    ("It is 4 or 5.", "5", 0),
    ("Answer: 4 or 5", "5", 0),
    (r"\boxed{4} \boxed{5}", "5", 0),
    (r"<think>\boxed{5}", "5", 0),
    (r"\boxed{5}</think>No idea.", "5", 0),
    (r"\boxed{}", "5", 0),
    ("", "5", 0),
]


@pytest.mark.parametrize(("completion", "answer", "expected"), CASES, ids=lambda v: str(v)[:30])
def test_final_answers(completion, answer, expected):
    score, feedback = judge(completion, answer)
    assert score == expected
    assert bool(feedback) != bool(expected)


def scores(pairs, timeout=5.0):
    episodes = [Episode(Task("", answer=answer), text=text) for text, answer in pairs]
    with closing(MathReward(MathSettings(timeout=timeout))) as reward:
        return reward.score([episodes], Call())


def test_every_shared_case_is_judged_right(shared_data):
    rows = [
        json.loads(line) for line in (shared_data / "math_answers.jsonl").read_text().splitlines()
    ]
    found = scores([(row["completion"], row["answer"]) for row in rows])
    assert [score.value for score in found] == [float(row["correct"]) for row in rows]


@pytest.mark.slow
def test_a_tower_of_powers_scores_zero_and_the_rest_go_on_off_the_main_thread():
    pairs = [
        (r"\boxed{9^{9^{9^{9}}}}", "1"),
        (r"\boxed{8^{8^{8^{8}}}}", "1"),
        ("2", "2"),
        ("2", None),
    ]
    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(scores, pairs, 1.5).result()
    assert [score.value for score in found] == [0, 0, 1, None]
    assert "took over 1.5 seconds" in found[0].feedback


@pytest.mark.slow
def test_only_running_time_counts_and_a_dead_worker_is_replaced(tmp_path, monkeypatch):
    (tmp_path / "slow_worker.py").write_text(
        "import os, time\n"
        "from etude.system.workers import serve\n"
        "time.sleep(1.2)\n"
        "serve(lambda s: os._exit(1) if s is None else time.sleep(s) or print('noise') or s)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with closing(WorkerPool("slow_worker", size=1)) as pool:
        *done, died, raised, last = pool.map([[0.2]] * 7 + [[None], [-1], [0]], timeout=1.0)
    assert (done, last) == ([0.2] * 7, 0)
    assert [type(died), type(raised)] == [RuntimeError, RuntimeError]
    assert "ValueError" in str(raised)
