"""Rows that hold pairs, labels or whole texts."""

import pytest

import etude
from etude.rollouts.data import from_data

import tiny

ASK, GOOD, BAD = (
    {"role": role, "content": text}
    for role, text in [("user", "Sky?"), ("assistant", "Blue."), ("assistant", "Green.")]
)
OFFLINE = {"rewards": None, "sample.group_size": None, "sample.max_new_tokens": None}
PROMPT = "<bos><turn>user\nSky?<end>\n<turn>assistant\n"


def plan(method, rows, **changes):
    return tiny.plan(method, "run", **OFFLINE | {"data.train": rows} | changes)


def read(method, rows, **changes):
    """Each episode's text, with what is trained in brackets."""
    planned = plan(method, rows, **changes)
    decode, tasks = planned.policy.template.tokenizer.decode, planned.train

    def text(episode):
        found, starts = "", {branch.tokens.start: branch.task for branch in episode.branches}
        for turn in episode.turns:
            found += decode(task.prompt_ids) if (task := starts.get(turn.tokens.start)) else ""
            said = decode(episode.completion_ids[turn.tokens.start : turn.tokens.stop])
            found += f"[{said}]" if turn.by_policy else said
        return found

    groups = from_data([tasks.task(n, n) for n in range(len(tasks))])
    return [[*map(text, group)] for group in groups]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Sky?", "chosen": "Blue.", "rejected": "Green."},
        {"Question": "Sky?", " Chosen": "Blue.", "REJECTED": "Green.", "answer": "blue"},
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "Sky?", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]},
        {
            "conversations": [{"from": "human", "value": "Sky?"}],
            "chosen": {"from": "gpt", "value": "Blue."},
            "rejected": {"from": "gpt", "value": "Green."},
        },
    ],
)
def test_each_layout_of_a_pair_reads_alike(row):
    assert read("dpo", [row]) == [[f"{PROMPT}[Blue.<end>]", f"{PROMPT}[Green.<end>]"]]
    assert not [note for note in plan("dpo", [row]).notes if "chosen" in note.lower()]


def test_a_spreadsheet_with_its_own_names_a_title_and_empty_rows(tmp_path):
    (file := tmp_path / "votes.csv").write_text("Votes;;\nask;won;lost\n\nSky?;Blue.;Green.\n;;\n")
    columns = {"prompt": "ask", "chosen": "won", "rejected": "lost"}
    found = read("dpo", str(file), **{"data.columns": columns})
    assert found == [[f"{PROMPT}[Blue.<end>]", f"{PROMPT}[Green.<end>]"]]


def test_whole_texts_share_their_first_words_and_take_no_template():
    row = {"chosen": "The sky is gray.", "rejected": "The sky is green."}
    assert read("dpo", [row]) == [["<bos>The sky is[ gray.<end>]", "<bos>The sky is[ green.<end>]"]]


def test_every_turn_after_the_two_part_is_trained_and_none_before():
    more = {"role": "user", "content": "Sure?"}
    row = {"chosen": [ASK, GOOD, more, BAD, more, GOOD], "rejected": [ASK, GOOD, more, GOOD]}
    between = "\n<turn>user\nSure?<end>\n<turn>assistant\n"
    start = f"{PROMPT}Blue.<end>{between}"
    assert read("dpo", [row]) == [
        [f"{start}[Green.<end>]{between}[Blue.<end>]", f"{start}[Blue.<end>]"]
    ]
    shouting = tiny.CHAT.replace("m.content", "m.content if loop.last else m.content | upper")
    [[chosen, _]] = read("dpo", [row], tokenizer=tiny.tokenizer(shouting))
    assert chosen.count("<bos>") == 2
    assert chosen.endswith(f"GREEN.<end>{between}[Blue.<end>]")


def test_ties_half_pairs_and_long_pairs_are_left_out_and_counted():
    rows = [{"prompt": "Sky?", "chosen": "Blue.", "rejected": r} for r in ("Blue.", "", "x" * 99)]
    planned = plan("dpo", [*rows, tiny.PAIRS[0]], **{"data.max_length": 50})
    notes = " ".join(planned.notes)
    assert len(planned.train) == 1
    assert "1 rows of data.train have a 'chosen' and a 'rejected' that the model would" in notes
    assert "1 rows of data.train have an empty 'chosen' or 'rejected'" in notes
    assert "1 rows of data.train are over data.max_length: dropped" in notes


def test_a_changed_rejected_reply_or_label_is_other_data():
    pair, labelled = tiny.PAIRS[0], tiny.LABELLED[0]
    assert plan("dpo", [pair]).train.digest != plan("dpo", [pair | {"rejected": "x"}]).train.digest
    assert plan("kto", [labelled, labelled | {"label": True}]).train.duplicates == 0


def test_labels_as_people_write_them():
    words = [True, "TRUE", 1, 1.0, " yes", "👍", False, "false", 0, "0.0", "No", -1]
    rows = [{"prompt": "Sky?", "completion": "Blue.", "Label": word} for word in [*words, None]]
    planned = plan("kto", [*rows, tiny.PAIRS[0]])
    groups = from_data([planned.train.task(n, n) for n in range(len(planned.train))])
    assert [group[0].task.label for group in groups[:-1]] == [True] * 6 + [False] * 6
    assert [episode.side for episode in groups[-1]] == ["chosen", "rejected"]
    assert "1 rows of data.train have an empty label: skipped." in planned.notes


@pytest.mark.parametrize(
    ("method", "row", "changes", "complaint"),
    [
        ("dpo", tiny.ROWS[0], {}, "row 1: the row has no 'chosen'.*set rewards"),
        (
            "dpo",
            {"chosen": [ASK, GOOD], "rejected": [ASK | {"content": "?"}, BAD]},
            {},
            "message 1",
        ),
        ("dpo", tiny.PAIRS[0], {"data.columns.chosen": "won"}, "'won', which the row lacks"),
        ("dpo", tiny.PAIRS[0], {"data.turns": "all"}, "data.turns would have no effect"),
        ("kto", tiny.ROWS[0], {}, "no 'label'"),
        ("kto", tiny.ROWS[0] | {"label": 3}, {}, "row 1: 'label' must be true or false"),
        ("reward_model", tiny.PAIRS[0] | {"margin": "big"}, {}, "'margin' must be a number"),
        ("sft", tiny.ROWS[0], {"data.columns.label": "answer"}, "columns.label would have no"),
        ("sft", {"text": "Once."}, {"data.system": "Hi"}, "no place for data.system"),
    ],
)
def test_a_row_that_does_not_suit_is_refused(method, row, changes, complaint):
    with pytest.raises(etude.InputError, match=complaint):
        plan(method, [row], **changes)


def test_sft_trains_a_whole_text_from_a_column_or_a_file(tmp_path):
    assert read("sft", [{"text": "Once."}]) == [["<bos>[Once.<end>]"]]
    assert read("sft", [{"Body": "Once."}], **{"data.columns.text": "body"}) == [
        ["<bos>[Once.<end>]"]
    ]
    (tmp_path / "a.txt").write_text("Once upon")
    cut = {"data.max_length": 5, "data.overlong": "truncate"}
    assert read("sft", str(tmp_path / "*.txt"), **cut) == [["<bos>[Once]"]]
    bare = tiny.tokenizer()
    bare.backend_tokenizer.post_processor = None
    assert read("sft", [{"text": "Once."}], tokenizer=bare) == [["O[nce.<end>]"]]
    texts = plan("sft", [{"text": f"Text {n}"} for n in range(5)], **{"data.holdout": 2})
    assert (len(texts.train), len(texts.validation)) == (3, 2)


SIDES = {"chosen": "Blue.", "rejected": "Green."}


@pytest.mark.parametrize(
    ("method", "row", "complaint"),
    [
        ("dpo", {"system": "Be brief.", "input": "Sky?", **SIDES}, "no prompt.*'input'.*'chosen'"),
        ("dpo", {"Prompt": "", **SIDES}, "no prompt, or an empty one"),
        ("dpo", {"messages": [ASK, GOOD], **SIDES}, "'messages' ends with a reply"),
        ("dpo", {"prompt": "Sky?", **SIDES, "chosen": ["a"]}, "'chosen' must be text"),
        ("sft", {"text": "2+2?", "completion": "4"}, "no prompt"),
        ("reward_model", {"prompt": "Sky?", **SIDES, "margin": "inf"}, "must be a number"),
    ],
)
def test_a_row_that_would_lose_a_part_is_refused(method, row, complaint):
    with pytest.raises(etude.InputError, match=complaint):
        plan(method, [row])


def test_a_prompt_that_is_not_there_is_noted():
    assert any("read as a whole text" in note for note in plan("dpo", [SIDES]).notes)
