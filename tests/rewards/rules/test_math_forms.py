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
    ("5", ["5"], ["5 lakh", r"5 \text{ crore}"]),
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
    # A last letter is no unit.
    (r"\pi r^2 h", [r"h \pi r^2", r"\pi r^{2}h \text{ cm}^3"], [r"\pi r^2", r"\pi r^2 l"]),
    (r"\pi r^2", [r"r^2 \pi"], [r"\pi r^2 h"]),
    ("a^2+2ab", ["2ab + a^2", "a(a+2b)"], ["a^2+2", "a^2 + 2bc"]),
    (r"\frac{1}{2}ab", [r"\frac{ab}{2}"], [r"\frac{1}{2}", r"\frac{1}{2}bc"]),
    (r"\frac{1}{2}mg", [r"\frac{gm}{2}"], [r"\frac{1}{2}"]),
    ("x^2 + 2 abc", ["2abc + x^2"], ["x^2 + 2", "2"]),
    ("2h+3g", ["3g + 2h"], ["2h + 3"]),
    ("3t", ["t + 2t", "3 t"], ["3", "3s"]),
    ("2h", ["2 h", "h + h"], ["2"]),
    (r"2\pi h", [r"2h\pi"], [r"2\pi"]),
    ("x+3", ["3 + x"], ["x+3t", "x + 3 s", "x+3m"]),
    ("1", ["1.0"], [r"1\mathrm{i}", "1c"]),
    # Units are compared where both have one.
    (
        "5",
        [
            "5 cm",
            "5cm",
            "5 m",
            "5m",
            r"5\text{ cm}^2",
            r"5\,\mathrm{m/s}",
            "5 hrs",
            "5 pcs",
            r"\$5",
        ],
        ["5x", "6 cm", r"5\text{ ft } 2\text{ in}"],
    ),
    (
        "5 m",
        ["5", "5m", "5 metres", r"5\text{ m}", r"\frac{10}{2} \text{ meters}", "x = 5 m"],
        ["5 km", r"5\text{ km}", "5 kilometers", "5 m^2", "5 m/s", "5 feet", "5 kg", r"5\%"],
    ),
    (
        r"\$5",
        ["5", "5 dollars", r"\$5.00", r"\$5 \text{ per day}"],
        ["5 cents", "€5", r"5\text{ cents}"],
    ),
    ("1", ["1st", r"1^{\text{st}}", "1 pm", "1°C", r"1^\circ F", r"\text{1 cm}"], ["1rd"]),
    ("9", [r"\$9/\text{hour}", "9 KG"], ["9 xy"]),
    (r"x \in (1, 3]", [r"1 < x \le 3"], ["1 < x < 3"]),
    ("$5", ["5 dollars"], ["5 cents"]),
    (r"12\text{ cm}^2", ["12 cm²", "12 square centimeters", "12"], ["12 cm", r"12\text{ cm}^3"]),
    ("60 mph", ["60 miles per hour", "60 mi/h"], ["60 km/h", "60 miles"]),
    (r"30^\circ", ["30 degrees", "30"], ["30 radians"]),
    (r"30^\circ\text{C}", [r"30^\circ", "30 degrees Celsius"], [r"30^\circ\text{F}"]),
    (r"2\sqrt{3} \text{ cm}", [r"\sqrt{12} cm"], [r"2\sqrt{3} \text{ m}"]),
    ("2 hours 5 minutes", ["2 hr 5 min"], ["2 days 5 hours", "2 minutes 5 hours"]),
    ("20-25 days", ["20 to 25 days"], ["20-25 weeks"]),
    ("7000000", ["7M", r"\$7M", r"7\text{M}", "0.007B", "7,000k"], ["7B", "7k", "7m"]),
    ("7M", ["7,000,000", "7 million"], ["7", "7B"]),
    ("2k", ["k + k"], ["2000", "2"]),
    ("3", ["3, 3", "x = 3, x = 3"], ["3, 4", "3, 3, 4", "(3, 3)", "3M"]),
    ("3, 3", ["3 and 3"], ["3, 4"]),
    (r"10,\!080", ["10080", "10,080", r"10,\!080"], ["10, 80", "80, 10"]),
    (r"\$32,\!348", ["32348", r"\$32,348"], ["348"]),
    ("11111111100", [r"11,\! 111,\! 111,\! 100"], ["11, 111, 100"]),
    ("2mg", ["2gm", "2 mg"], ["2", "2m"]),
    (r"\frac{3}{2} mg", ["1.5gm"], ["1.5"]),
    ("250", ["250mg", "250 mg", "250 rpm", "250 ppm", "250 mmHg"], [r"250\text{ or 300}"]),
    ("£5", ["5", "5 pounds", "£5.00"], ["€5", "5 pence", "£6"]),
    ("2.5", ["€2.50", r"2 \text{ and a half}"], ["€2"]),
    ("40 sq ft", ["40 sqft"], ["40 ft"]),
    (r"2\sqrt{3}", [r"2\sqrt{3} m"], [r"2\sqrt{3} h"]),
    ("20 m/s", [r"20\text{ m s}^{-1}"], [r"20 \mathrm{~m} \mathrm{~s}^{-2}"]),
    ("9.8 m/s^2", [r"9.8 \mathrm{~m} \mathrm{~s}^{-2}"], [r"9.8\text{ m s}^{-1}"]),
    # An inequality counts as its interval once it is solved.
    (
        "[1,3)",
        [r"\{x \mid 1 \le x < 3\}", r"\left\{x \in \mathbb{R} : 1 \le x < 3\right\}"],
        [r"\{x | 1 < x < 3\}", r"\{x \in \mathbb{Z} : 1 \le x < 3\}"],
    ),
    (r"\{x | x > 2\}", [r"(2, \infty)", "x > 2", r"\{x \mid 2 < x\}"], [r"\{x | x > 3\}"]),
    (
        "[-2,7]",
        [
            r"-2 \le x \le 7",
            r"7 \geq t \geq -2",
            r"x \in [-2, 7]",
            r"x \ge -2 \text{ and } x \le 7",
        ],
        ["-2<x<7", r"-2 \le x < 7", r"x^2 - 5x - 14 \le 0", r"x \ge -2 \text{ or } x \le 7"],
    ),
    (r"(-\infty,4)", ["x<4", "4 > x"], [r"x \le 4", "x > 4", "2x < 8"]),
    (r"[\frac{1}{2}, \infty)", [r"x \ge 0.5", r"x \geq \frac{1}{2}"], ["x > 0.5"]),
    (r"(-\infty,1)\cup(3,\infty)", [r"x<1 \text{ or } x>3", "x > 3, x < 1"], ["x<1", "1<x<3"]),
    (r"x<1 \text{ or } x>3", [r"(-\infty,1)\cup(3,\infty)"], [r"(-\infty,1)", "y<1, y>3"]),
    (r"-2 \le x \le 7", ["[-2,7]", r"7 \ge x \ge -2"], ["(-2,7)", r"-2 \le y \le 7"]),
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
    (
        "5 m",
        ["It is 5 m.", "Of 5 km, it is 5 meters.", "It is 5 in all.", r"It is $5 \text{ m}$."],
        ["It is 5 km.", r"It is \boxed{5} km.", r"It is $\boxed{5}$ feet.", "#### 5 km"],
    ),
    ("$5", ["It costs $5.", "It is $5$.", "It is 5 dollars each."], ["It is 5 cents."]),
    ("€5", ["It is €5.", "It is 5 euros."], ["It is £5.", "It is €6."]),
    ("5 cents", ["It is $5$ cents.", "It is 5¢."], ["It costs $5.", r"It is \$\boxed{5}."]),
    ("12", [r"The area is $12 \text{ cm}^2$.", "It is $12 cm$."], ["It is $12 ab$."]),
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
