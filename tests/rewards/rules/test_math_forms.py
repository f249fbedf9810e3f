import json
from contextlib import closing

import pytest

from etude.episode import Episode, Task
from etude.rewards.reward import Call
from etude.rewards.rules.math import MathReward, MathSettings
from etude.rewards.rules.math_judge import judge

# Model-labelled: the answer, what is right for it, and what is wrong.
BOXED = [
    (r"8\times10^{-21}", ["8e-21", r"0.8\cdot10^{-20}"], [r"4\times10^{-21}", "0", "8e-22"]),
    ("0.0000005", [r"5\times10^{-7}", r"\frac{1}{2000000}"], ["0.0000004", "0", "-0.0000005"]),
    ("0", ["0.0"], ["0.0000001", "10^{-30}"]),
    (r"\frac{1}{31!}", [r"\frac{32}{32!}"], [r"\frac{1}{30!}"]),
    ("2^{-100}", ["4^{-50}"], ["2^{-101}"]),
    ("e^{-50}", [r"\frac{1}{e^{50}}"], ["e^{-60}"]),
    (r"\sqrt{2}", ["1.414214", "1.41421"], [r"\sqrt{2}+10^{-20}", "1.414", "1.41422"]),
    (r"\sqrt{2}+\sqrt{3}", [r"\sqrt{5+2\sqrt{6}}"], [r"\sqrt{5}"]),
    (r"\frac{1}{3}", ["0.333333", "0.33333334"], ["0.333", "0.33333"]),
    (r"\frac{1}{81}", ["0.012346"], ["0.0123"]),
    (r"\frac{10^{-9}}{3}", ["3.33333e-10"], ["3.3e-10"]),
    (r"\frac{10^{21}}{3}", ["3.33333e20"], ["3.3e20"]),
    ("1000000.02", ["1,000,000.020"], ["1000000.01", "1000000"]),
    ("1000001", ["1000001.0"], ["1000000.0", "1.0e6"]),
    (r"6.02\times10^{23}", ["602" + "0" * 21], [r"6.03\times10^{23}"]),
    ("0.3", ["0.30000000000000004", r"30\%"], ["0.30001"]),
    (r"9\%", ["9", "0.09"], ["0.9"]),
    (r"0.00002\%", ["0.0000002"], [r"0.00001\%"]),
    ("(1, 0.0000005)", ["(1, 5/10000000)"], ["(1, 0.0000004)"]),
    ("[0, 2^{-70}]", ["[0, 4^{-35}]"], ["[0, 2^{-71}]"]),
    (r"\{1, 2^{-70}\}", [r"\{4^{-35}, 1\}"], [r"\{1, 2^{-71}\}"]),
    ("x = 2^{-70}", ["4^{-35}"], ["x = 2^{-71}"]),
    (r"x = \frac{1}{3}", ["x = 0.333333"], ["x = 0.333"]),
    ("x < 2^{-70}", ["4^{-35} > x"], ["x < 2^{-71}"]),
    ("2^{-70} x", ["x / 2^{70}"], ["2^{-71} x"]),
    ("0.3x", ["0.1x + 0.2x"], ["0.31x"]),
    ("2^{-70} i", ["4^{-35} i"], ["2^{-71} i"]),
    (
        r"\begin{pmatrix}1\\0.0000005\end{pmatrix}",
        [r"\begin{pmatrix}1\\5\times10^{-7}\end{pmatrix}"],
        [r"\begin{pmatrix}1\\0.0000004\end{pmatrix}"],
    ),
    (r"2\sqrt{3} meters", [r"\sqrt{12}"], [r"2\sqrt{5} meters", "2"]),
    (r"8\times10^{-21} joules", ["8e-21 joules"], [r"8\times10^{-20} joules"]),
    ("5, 9 and 20", ["20, 5, 9", r"5, 9 \text{ and } 20"], ["3, 8 and 20", "20", "9 and 20"]),
    ("5, 9, 20", ["5, 9, and 20", r"\{5, 9, 20\}"], ["1, 5, 9, 20", r"\pi, 5, 9, 20"]),
    ("2, 3", ["x = 2, x = 3", r"3, \frac{4}{2}"], [r"\sqrt{5}, 2, 3", "2, 3x", "[2, 3]", "2, 3!"]),
    ("20", ["20 apples"], ["3, 8 and 20", "3, 8 and 20 apples"]),
    (r"\sqrt{2} and 3", [r"3, \sqrt{2}"], [r"\sqrt{5} and 3"]),
    (
        "3 hours 20 minutes",
        [r"3 \text{ hours and } 20 \text{ minutes}"],
        ["5 hours 20 minutes", "20 hours 3 minutes", "20"],
    ),
    ("3:10", ["03:10", r"3:10 \text{ p.m.}"], ["6:20", "0.3", "3:10, 4:10", "3"]),
    ("3:10 PM", ["15:10", "3:10"], ["3:10 AM", "3:20 PM"]),
    ("3:00", ["3 pm", "3"], ["4:00", "3:30"]),
    ("1:02:30", ["01:02:30"], ["1:30:02"]),
    ("1:2", ["2:4", r"\frac{1}{2}"], ["2:1"]),
    ("1:2:3", ["2:4:6"], ["1:3:2"]),
    ("7", ["7 dollars"], ["7 million", r"7 \text{ million}", "7 dozen", "7 Thousand people"]),
    ("7000000", ["7 million", r"\$7\text{ million dollars}", "0.007 billion"], ["7 billion"]),
    ("2.5 million", ["2,500,000", "2 million 500 thousand", "5/2 million"], ["2.5", "2.5 billion"]),
    ("500000", [r"\frac{1}{2} \text{ million}", "5 hundred thousand"], ["5 hundred"]),
    ("36", ["3 dozen eggs"], ["36 dozen"]),
    ("1, 2, 2", ["2, 1, 2", r"1, 2, \frac{4}{2}", r"2}, \boxed{2}, \boxed{1"], ["1, 1, 2", "1, 2"]),
    (r"\pi, 2", [r"2, \pi"], [r"\pi, \pi, 2"]),
    ("20-25", ["20 - 25", "20–25", r"20 \text{ to } 25 days"], ["10-15", "-5", "10-15, 20-25"]),
    (r"1.5-2.5\%", ["1.5 to 2.50"], ["2.5-3.5"]),
    ("2024-02-02", ["2024/2/2"], ["2024-03-01", "2020"]),
    ("April 3, 2024", ["3rd of Apr. 2024", "2024-04-03"], ["March 3, 2024", "April 4, 2024"]),
    ("September 3", [r"\text{Sept } 3", "3 September"], ["December 3"]),
    ("6/8/2020", ["06/08/2020"], ["3/4/2020"]),
    ("ABC", [r"\text{ABC}", "abc"], ["ACB"]),
    ("silent", ["Silent"], ["listen"]),
    ("xy", ["yx"], ["x"]),
    ("101_3", ["101_{3}", "101"], ["101_2"]),
    ("-7", ["negative 7", "minus 7", "−7"], ["7"]),
    ("0.007", ["7 thousandths"], ["7 thousand", "7 tenths"]),
    ("2.5", ["2 1/2", "2½", "2 and a half"], ["2", "2 1/4"]),
    (
        "602" + "0" * 21,
        ["6.02 x 10^{23}", r"6.02e23 \text{ atoms}", "6.02 × 10²³", "N = 6.02e23"],
        ["6.02 x 10^{22}", r"6.03e23 \text{ atoms}"],
    ),
    ("2e-1", ["0.2"], ["2e-2"]),
]
PROSE = [
    ("5, 9 and 20", ["They are 5, 9 and 20.", "They are $5$, $9$ and $20$."], ["3, 8 and 20"]),
    ("20", ["Of the 30, 20.", "He had 25 and 20 are left."], ["It is one of 3, 8 and 20."]),
    ("3:10", ["She left at 2:00 and is there at 3:10."], ["At 6:20.", "At 3:10 or 3:20."]),
    ("3", ["At 3:00 pm."], ["At 3:10.", "It is 3e-9.", "It is 3 x 10^8 m/s."]),
    ("7", ["It is 7."], ["It is 7 million.", "Answer: $7 million", "It is **7** million."]),
    ("7000000", ["About $7 million in all.", "It is $7$ million.", "#### 7 million"], ["7"]),
    ("8e-21", ["It is 8e-21.", r"It is $8 \times 10^{-21}$ J."], ["It is 4e-21."]),
    (
        "2",
        ["2^{10} ends in 4, so it is 2.", "It is 2!"],
        ["It is 2^{10}.", "It is 2π.", "2²", "2¼"],
    ),
    ("8", ["The answer is 8, as 8^{2} is the area.", "It is 8 m²."], [r"8\sqrt{3}", "8 squared"]),
    ("7", ["It is 7m.", "It is 7 squared meters."], ["It is 7M.", "7 bn", "It is negative 7."]),
    ("7000000", ["It is $7M.", "A 7-million loss."], ["It is 7k."]),
    ("30", ["There are 30 tenth graders."], ["It is 30 tenths."]),
    ("10", ["It is 10."], ["It is 6.02 × 10²³", "The answer is 10^{10}."]),
    ("10000000000", ["The answer is 10^{10}.", "It is 1*10**10"], ["It is 10^{11}."]),
    (r"2\pi", ["It is 2π."], ["It is 2."]),
    ("-5", ["The answer is −5.", "It is -$5."], ["It is 5.", "It is 9 minus 5."]),
    ("20-25", ["Not 10-15, but 20 to 25."], ["It is 10-15."]),
    ("April 3, 2024", ["It is on April 3rd, 2024."], ["It is on March 3, 2024."]),
    ("5", ["She comes 5^{th}.", "It is the non-negative 5.", "On May 5."], ["It is 5^{n}."]),
    ("101_3", ["It is 101_3."], ["It is 101_2."]),
]


@pytest.mark.parametrize(("answer", "right", "wrong"), BOXED, ids=[case[0] for case in BOXED])
def test_a_boxed_answer_is_compared_whole_and_at_its_own_scale(answer, right, wrong):
    assert [r for r in right + wrong if judge(rf"So \boxed{{{r}}}.", answer)[0]] == right


@pytest.mark.parametrize(("answer", "right", "wrong"), PROSE, ids=[case[0] for case in PROSE])
def test_an_answer_in_prose_is_read_whole(answer, right, wrong):
    assert [reply for reply in right + wrong if judge(reply, answer)[0]] == right


def test_the_question_tells_a_ratio_from_a_time_and_may_count_in_dozens():
    cases = [
        ("What is the ratio of cats to dogs?", "6:20", "3:10", 1),
        ("When does the operation start?", "6:20", "3:10", 0),
        ("How many dozens of eggs?", "7 dozen eggs", "7", 1),
        ("How many dozens of eggs?", "7 thousand", "7", 0),
        ("She shares 3 dozen eggs. How many are left?", "7 dozen", "7", 0),
        ("What is half of $14 million?", r"7 \text{ million}", "7", 1),
        ("What is half of $14 million?", "7 million", "7000000", 1),
        ("What is half of $14 million?", "7M in all", "7", 1),
        ("What is its molarity?", "0.5M acid", "0.5", 1),
        ("How many are there?", "7M people", "7", 0),
    ]
    group = [Episode(Task(q, answer=a), text=rf"\boxed{{{text}}}") for q, text, a, _ in cases]
    with closing(MathReward(MathSettings(timeout=60))) as reward:
        assert [s.value for s in reward.score([group], Call())] == [case[-1] for case in cases]


def test_gsm8ks_solutions_are_right_for_their_own_answers(shared_data):
    for line in (shared_data / "gsm8k" / "test.jsonl").read_text().splitlines():
        solution = json.loads(line)["answer"]
        assert judge(solution, solution.rpartition("####")[2].strip()) == (1, "")
