"""Each message, call, result and label of a row is read as it was meant, or the row is refused."""

import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

import etude
from etude.data.read.files.sources import DataSource
from etude.data.read.layouts import RowLayout
from etude.rollouts.data import from_data

import tiny

OFFLINE = {"rewards": None, "sample.group_size": None, "sample.max_new_tokens": None}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(sku, **fields):
    return {"type": "function", **fields, "function": {"name": "stock", "arguments": {"sku": sku}}}


def written(sku):
    return json.dumps(call(sku)["function"])


ASK, GOOD, BAD = said("user", "Sky?"), said("assistant", "Blue."), said("assistant", "Green.")
SYSTEM, EARLIER = said("system", "Be brief."), [said("user", "Hi"), said("assistant", "Hello.")]
ACTING = [said("assistant", "", tool_calls=[call("a")]), said("tool", "3"), GOOD]
SIDES = {"chosen": "Blue.", "rejected": "Green."}


def plan(method, rows, **changes):
    offline = OFFLINE if method == "dpo" else {}
    return tiny.plan(method, "run", **offline | {"data.train": rows} | changes)


def tasks(method, rows, **changes):
    train = plan(method, rows, **changes).train
    return [train.task(n, n) for n in range(len(train))]


def trained(method, row, **changes):
    """For each episode, the text of each stretch that is trained."""
    [group], decode = from_data(tasks(method, [row], **changes)), tiny.tokenizer().decode
    return [
        [
            decode(e.completion_ids[turn.tokens.start : turn.tokens.stop]).removesuffix("<end>")
            for turn in e.policy_turns
        ]
        for e in group
    ]


def conversation(*turns, **columns):
    [task] = RowLayout().read("", {"messages": [*turns], **columns}).tasks
    return [*task.messages, task.reply]


def classified(names, numbers, column="label"):
    rows = [{"prompt": f"{n}?", "completion": "R", column: k} for n, k in enumerate(numbers)]
    return datasets.Dataset.from_list(rows).cast_column(column, datasets.ClassLabel(names=names))


@pytest.mark.parametrize("form", ["object", "stream", "table", "parquet", "folder"])
def test_kto_reads_a_class_label_by_its_names(form, tmp_path):
    rows = classified(["good", "bad"], [0, 1, 1, -1])
    rows.to_parquet(parquet := str(tmp_path / "a.parquet"))
    rows.save_to_disk(folder := str(tmp_path / "saved"))
    forms = {"object": rows, "stream": rows.to_iterable_dataset(), "table": rows.data.table}
    given = (forms | {"parquet": parquet, "folder": folder})[form]
    assert [task.label for task in tasks("kto", given)] == [True, False, False]


def test_classes_that_say_neither_good_nor_bad_are_refused():
    with pytest.raises(etude.InputError, match=r"row 1: 'label' must be .* not 'cat'"):
        plan("kto", classified(["cat", "dog"], [0, 1]))


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["harmful", "helpful"], [False, True]),
        (["good", "harmful"], [True, False]),
        (["helpful", "bad"], [True, False]),
    ],
)
def test_unless_strict_such_classes_are_read_by_number_or_by_the_other_name(names, labels):
    planned = plan("kto", classified(names, [0, 1]), **{"data.strict": False})
    assert [task.label for task in planned.train.turns()] == labels
    assert "'label' must be true or false" in planned.warnings[0]


def test_a_third_class_is_never_a_label():
    with pytest.raises(etude.InputError, match=r"row 3: 'label' must be .* not 'c'"):
        plan("kto", classified(["a", "b", "c"], [0, 1, 2]), **{"data.strict": False})


def test_sft_skips_the_class_that_is_named_bad():
    assert [task.prompt for task in tasks("sft", classified(["bad", "good"], [0, 1]))] == ["1?"]


def test_a_label_that_the_reply_states_is_its_class_and_no_verdict():
    pairs = ("bad", "bad"), ("It is Bad.", "bad"), ("false", False), ("A bad guess.", "bad")
    rows = [{"prompt": "Rate.", "completion": text, "label": label} for text, label in pairs]
    assert [task.reply["content"] for task in tasks("sft", rows)] == ["bad", "It is Bad.", "false"]


@pytest.mark.parametrize("prompt", ["Q\r\nx", [said("user", "Q\r\nx")]])
def test_a_pairs_prompt_may_be_spaced_unlike_its_sides(prompt):
    ask = said("user", "Q\nx")
    [task] = tasks("dpo", [{"prompt": prompt, "chosen": [ask, GOOD], "rejected": [ask, BAD]}])
    assert (task.messages, task.reply, task.rejected.reply) == ([ask], GOOD, BAD)


def test_a_class_label_is_its_name_as_an_answer_and_at_any_depth():
    letters = datasets.ClassLabel(names=["A", "B"])
    features = {"prompt": datasets.Value("string"), "answer": letters}
    features |= {"tags": datasets.List(letters), "spans": datasets.List({"tag": letters})}
    row = {"prompt": "Q", "answer": 1, "tags": [1, 0], "spans": [{"tag": 0}]}
    [task] = tasks("grpo", datasets.Dataset.from_list([row], datasets.Features(features)))
    assert task.answer == "B"
    assert (task.columns["tags"], task.columns["spans"]) == (["B", "A"], [{"tag": "A"}])


@pytest.mark.parametrize("method", ["dpo", "kto", "reward_model"])
@pytest.mark.parametrize("name", ["query", "Frage"])
def test_a_pair_whose_prompt_has_another_name_is_refused_until_it_is_mapped(method, name, tmp_path):
    (file := tmp_path / "a.csv").write_text(f"{name},chosen,rejected\nSky?,It is blue,It is red\n")
    with pytest.raises(etude.InputError, match=f"line 2: .*data.columns.prompt={name}"):
        plan(method, str(file))
    assert tasks(method, str(file), **{"data.columns.prompt": name})[0].messages == [ASK]
    [task] = tasks(method, str(file), **{"data.columns.prompt": "chosen"})
    assert (task.whole, task.prompt) == (True, "It is")


def test_a_pair_that_lacks_the_prompt_which_the_others_have_is_refused():
    with pytest.raises(etude.InputError, match="1 pairs have no 'prompt', unlike the others"):
        plan("dpo", [{"prompt": "Sky?", **SIDES}, SIDES])


def test_whole_texts_may_have_columns_that_are_no_prompt():
    row = {"chosen": "Sky? Blue.", "rejected": "Sky? Red.", "query": "Sky?", "n": "3"}
    assert tasks("dpo", [row | {"prompt_id": "a1", "source": "web"}])[0].prompt == "Sky?"


@pytest.mark.parametrize("name", ["query", "system", "user_input"])
def test_a_text_is_not_trained_whole_without_its_prompt(name):
    with pytest.raises(etude.InputError, match=f"without '{name}'.*data.columns.prompt"):
        plan("sft", [{"text": "Blue.", name: "Sky?"}])
    assert tasks("sft", [{"text": "Blue.", name: "Sky?"}], **{"data.columns.text": "text"})[0].whole


@pytest.mark.parametrize("name", ["system_message", "System Prompt", "sys_prompt"])
def test_a_system_message_is_read_under_its_usual_names(name):
    assert conversation(ASK, GOOD, **{name: "Be brief."}) == [SYSTEM, ASK, GOOD]


@pytest.mark.parametrize(
    ("prompt", "start", "whole"),
    [
        ([*EARLIER, ASK], [ASK], [*EARLIER, ASK]),
        ([SYSTEM, ASK], [ASK], [SYSTEM, ASK]),
        ([*EARLIER, ASK], [SYSTEM, ASK], [SYSTEM, *EARLIER, ASK]),
        (EARLIER, [ASK], [*EARLIER, ASK]),
        ([*EARLIER, ASK, GOOD], [ASK], [*EARLIER, ASK]),
        ([ASK, *ACTING[:2]], [ACTING[1]], [ASK, *ACTING[:2]]),
    ],
)
def test_a_pair_keeps_what_its_sides_do_not_repeat_of_the_prompt(prompt, start, whole):
    [task] = tasks("dpo", [{"prompt": prompt, "chosen": [*start, GOOD], "rejected": [*start, BAD]}])
    assert [*task.messages, task.reply] == [*whole, GOOD]
    assert [*task.rejected.messages, task.rejected.reply] == [*whole, BAD]


@pytest.mark.parametrize("method", ["sft", "kto"])
def test_a_completion_that_repeats_the_question_asks_it_once(method):
    [task] = tasks(method, [{"prompt": [*EARLIER, ASK], "completion": [ASK, GOOD], "label": True}])
    assert (task.messages, task.reply, task.earlier) == ([*EARLIER, ASK], GOOD, ())


@pytest.mark.parametrize("prompt", ["Sea?", [said("user", "Sea?")]])
def test_a_pair_with_two_different_prompts_is_refused(prompt):
    row = {"prompt": prompt, "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}
    with pytest.raises(etude.InputError, match=r"not that in 'prompt'.*columns.prompt=chosen"):
        plan("dpo", [row])
    assert tasks("dpo", [row], **{"data.columns.prompt": "chosen"})[0].messages == [ASK]


@pytest.mark.parametrize(
    ("worse", "changes"),
    [
        ({"rejected_response": "Green."}, {}),
        ({"rejected_response": [BAD]}, {}),
        ({"rejected_messages": [*EARLIER, ASK, BAD]}, {}),
        ({"lost": "Green."}, {"data.columns": {"chosen": "messages", "rejected": "lost"}}),
    ],
)
def test_a_rejected_response_replaces_all_that_follows_the_last_question(worse, changes):
    row = {"messages": [*EARLIER, ASK, *ACTING], **worse}
    assert trained("dpo", row, **changes) == [[f"CALL {written('a')}", "Blue."], ["Green."]]
    assert tasks("dpo", [row], **changes)[0].rejected.messages == [*EARLIER, ASK]


def test_a_side_may_start_with_a_call_or_end_with_a_result():
    calling = [{"from": "function_call", "value": written("a")}, said("tool", "3")]
    row = {"prompt": "Sky?", "chosen": [GOOD], "rejected": calling}
    assert trained("dpo", row) == [["Blue."], [f"CALL {written('a')}"]]


@pytest.mark.parametrize(
    "row",
    [{"prompt": [*EARLIER, ASK], "completion": ACTING}, {"messages": [*EARLIER, ASK, *ACTING]}],
)
@pytest.mark.parametrize("forks", [False, True])
def test_kto_judges_every_turn_of_a_reply_as_one(row, forks):
    shouting = tiny.CHAT.replace(
        "m.content", "m.content | upper if loop.length > 4 and loop.first else m.content"
    )
    changes = {"tokenizer": tiny.tokenizer(shouting)} if forks else {}
    row = row | {"label": False}
    assert trained("kto", row, **changes) == [[f"CALL {written('a')}", "Blue."]]
    [[episode]] = from_data(tasks("kto", [row], **changes))
    assert (episode.task.label, len(episode.branches)) == (False, 1 + forks)


THOUGHT = "<think>Rayleigh.</think>Blue."


def test_a_reward_model_skips_a_pair_that_differs_only_in_thinking_and_shows_what_it_scores():
    rows = [
        {"prompt": "Sky?", "chosen": THOUGHT, "rejected": "<think>Pigs.</think>Blue."},
        {"prompt": [ASK], "chosen": [GOOD | {"reasoning_content": "So."}], "rejected": [GOOD]},
        {"prompt": "Sky?", "chosen": THOUGHT, "rejected": "Green."},
    ]
    changes = {"data.train": rows, "data.eval": rows}
    report = etude.check(**tiny.settings("reward_model", "run", **changes))
    assert "1 rows to train on, 1 to validate on" in report
    assert "2 rows of data.train have a 'chosen' and a 'rejected' that the model would" in report
    assert "-- it scores (7 tokens)\nBlue.<end>\n" in report
    assert "Rayleigh" not in report
    assert len(plan("dpo", rows[:1]).train) == 1


def test_dpo_skips_a_pair_whose_tokens_are_the_same():
    rows = [
        {"prompt": [ASK], "chosen": [GOOD | {"score": 1}], "rejected": [GOOD | {"score": 0}]},
        {"prompt": "Sky?", "chosen": "x" * 99 + "a", "rejected": "x" * 99 + "b"},
        {"prompt": "Sky?", **SIDES},
    ]
    [task] = tasks("dpo", rows, **{"data.max_length": 50, "data.overlong": "truncate"})
    assert task.origin.endswith("row 3")


HITS = [{"title": "Zürich", "text": "one"}, {"title": "Bern", "text": "two"}]


@pytest.mark.parametrize(
    "result",
    [
        *(HITS, [], {}, ["a", "b"], [1, 2], [{"text": "one"}, {"text": "two"}]),
        [{"type": "text", "text": "one", "page": 7}],
        [{"type": "file", "name": "a.py"}, {"type": "folder", "name": "b"}],
    ],
)
def test_a_result_that_is_data_is_json(result):
    found = conversation(ASK, ACTING[0], said("tool", result), GOOD)[2]["content"]
    assert found == json.dumps(result, ensure_ascii=False)


@pytest.mark.parametrize("reply", [HITS, [{"type": "city", "text": "Bern"}], ["a", "b"]])
def test_a_reply_that_is_data_is_json(reply):
    assert json.loads(conversation(ASK, said("assistant", reply))[1]["content"]) == reply


def test_a_result_in_text_parts_is_text():
    parts = [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]
    assert conversation(ASK, ACTING[0], said("tool", parts), GOOD)[2]["content"] == "one two"


@pytest.mark.parametrize("part", [{"type": "image", "text": ""}, {"type": "vote", "text": "up"}])
def test_a_part_that_cannot_be_shown_is_refused_by_its_type(part):
    with pytest.raises(etude.InputError, match=f"has a part that .*{part['type']}"):
        conversation(said("user", [part, {"type": "text", "text": "Sky?"}]), GOOD)


SCHEMA = {"type": "object", "properties": {"sku": {"type": "string"}}}


@pytest.mark.parametrize(
    "bare",
    [{"parameters": SCHEMA}, {"input_schema": SCHEMA}, {"type": "function", "parameters": SCHEMA}],
)
def test_a_bare_schema_gets_the_wrapper_that_templates_take(bare):
    [task] = (
        RowLayout().read("", {"prompt": "Q", "tools": json.dumps([{"name": "stock"} | bare])}).tasks
    )
    assert task.tools == [{"type": "function", "function": {"name": "stock", "parameters": SCHEMA}}]


def test_calls_and_results_may_be_parts():
    calls = [
        {"type": "reasoning", "value": "Look."},
        {"type": "tool_call", "value": written("a")},
        {"type": "tool_use", "id": "c2", "name": "stock", "input": {"sku": "b"}},
    ]
    results = [
        {"type": "tool_result", "content": "3"},
        {"type": "tool_result", "tool_use_id": "c2", "content": HITS},
    ]
    assert conversation(ASK, said("assistant", calls), said("user", results), GOOD) == [
        ASK,
        said(
            "assistant", "", reasoning_content="Look.", tool_calls=[call("a"), call("b", id="c2")]
        ),
        said("tool", "3"),
        said("tool", json.dumps(HITS, ensure_ascii=False), tool_call_id="c2"),
        GOOD,
    ]


@pytest.mark.parametrize(
    "calling",
    [
        lambda sku: {"from": "function_call", "value": written(sku)},
        lambda sku: said("tool_call", written(sku)),
        lambda sku: said("assistant", None, tool_calls=[call(sku)]),
    ],
)
@pytest.mark.parametrize("first", [[], [said("assistant", "Wait.")]])
def test_calls_in_a_row_are_one_turn(calling, first):
    results = [said("tool", "3"), said("tool", "9")]
    turn = said("assistant", "Wait." * len(first), tool_calls=[call("a"), call("b")])
    found = conversation(ASK, *first, calling("a"), calling("b"), *results, GOOD)
    assert found == [ASK, turn, *results, GOOD]


@pytest.mark.parametrize(
    ("numbers", "declared", "expected"),
    [
        ([1.0, 2.0], None, "[1.0, 2.0]"),
        ([1.0, 2.5], "number", "[1.0, 2.5]"),
        ([1.0, 2.0], "integer", "[1, 2]"),
        ([1] * 600 + [2.5], None, str([1] * 600 + [2.5])),
    ],
    ids=["floats", "number", "integer", "widened"],
)
def test_a_number_in_parquet_keeps_its_type(numbers, declared, expected, tmp_path):
    tool = {"name": "f", "parameters": {"properties": {"a": {"type": declared}}}}
    calls = [{"name": "f", "arguments": {"a": number}} for number in numbers]
    rows = [
        {"messages": [ASK, said("assistant", "", tool_calls=[each])], "tools": [tool]}
        for each in calls
    ]
    pyarrow.parquet.write_table(table := pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    for given in (str(tmp_path / "a.parquet"), table, datasets.Dataset(table)):
        read = [row["messages"][1] for _, row in DataSource("data.train", given).rows(())]
        assert str([reply["tool_calls"][0]["arguments"]["a"] for reply in read]) == expected
