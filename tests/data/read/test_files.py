"""Files as people save them read the same as clean ones, or get a message that names the cause."""

import bz2
import gzip
import json
import lzma
import pickle
import re
import tracemalloc
import zipfile
from datetime import date

import datasets
import numpy
import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from etude.config.tables.data import DataSettings, PlainTextSettings
from etude.data.chat.lengths import Encoder
from etude.data.chat.template import Template
from etude.data.read.files import textfiles
from etude.data.read.files.sources import DataSource
from etude.data.read.layouts import RowLayout
from etude.data.read.parts import Part, parts_of
from etude.data.tasks import TaskSet
from etude.errors import InputError

import matrix
import tiny

ROWS = [{"question": 'Café; "two", or 3?', "answer": "72"}, {"question": "a\nb", "answer": "0.5"}]
EXPECTED = [(row["question"], row["answer"]) for row in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'question,answer\n"Café; ""two"", or 3?",72\n"a\nb",0.5\n'
SEMICOLONS = 'question;answer\n"Café; ""two"", or 3?";72\n"a\nb";0.5\n'
ENCODER = Encoder(Template("tiny", tiny.tokenizer(None)))


def read(given, key="data.train", columns=None, **choice):
    given = str(given) if hasattr(given, "exists") else given
    tasks = TaskSet([Part(DataSource(key, given, **choice), RowLayout(columns or {}))], ENCODER)
    return [(task.prompt, task.answer) for task in (tasks.task(n, n) for n in range(len(tasks)))]


FORMS = {
    "clean.jsonl": LINES,
    "blank lines.jsonl": "\n \n" + LINES.replace("}\n", "}\n\n{}\n"),
    "no last newline.JSONL": LINES.rstrip(),
    "case.jsonl": LINES.replace('"question"', '"Question "').replace('"answer"', '"ANSWER"'),
    "numbers.jsonl": LINES.replace('"72"', "72.0").replace('"0.5"', "0.5"),
    "really lines.json": LINES,
    "array.json": json.dumps(ROWS, indent=2),
    "joined arrays.json": "\n".join(json.dumps([row]) for row in ROWS),
    "one line.json": json.dumps(ROWS),
    "clean.csv": CSV,
    "semicolons.csv": SEMICOLONS,
    "sep.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace("n;a", "n\ta").replace('";7', '"\t7').replace('";0', '"\t0'),
    "title.csv": "Questions, week 3,\nQuestion\n,\n" + CSV + ",\n\n",
    "case.csv": CSV.replace("question,answer", '"Question", ANSWER'),
    "spare column.csv": CSV.replace("answer\n", "answer,\n").replace("72", "72,"),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")],
)
def test_every_form_reads_the_same(name, encoding, newline, tmp_path):
    (tmp_path / name).write_text(FORMS[name], encoding=encoding, newline=newline)
    assert read(tmp_path / name) == EXPECTED


GOOD = '{"prompt": "a"}\n'
BAD = [
    ("a.jsonl", "", "has no rows"),
    ("a.csv", "\n\n", "has no rows"),
    ("a.csv", "prompt,answer\n", "has no rows"),
    ("a.json", "[]", "has no rows"),
    ("a.jsonl", GOOD + '\n{"prompt": "b"\n' + GOOD, "line 3: the row is not valid JSON"),
    ("a.jsonl", GOOD + '{"prompt": "b', "line 2: the row is not valid JSON"),
    ("a.json", "[\n" + GOOD, "closed by"),
    ("a.jsonl", GOOD + "7\n", "line 2: a row must be an object"),
    ("a.jsonl", GOOD + '{"query": "b"}', "line 2: .*'query'.*data.columns.prompt"),
    ("a.jsonl", '{"prompt": " ", "answer": 1}', "line 1: the row has no prompt"),
    ("a.jsonl", '{"prompt": {"a": 1}}', "line 1: 'prompt' must be text"),
    ("a.jsonl", '{"prompt": "a", "Prompt": "b"}', "two columns are named 'prompt'"),
    ("a.jsonl", r'{"prompt": "\ud800"}', "line 1: .*surrogate"),
    ("a.jsonl", '{"prompt": "a", "x": ' + "[" * 70 + "]" * 70 + "}", "limit is 64"),
    ("a.jsonl", '{"x": ' + "[" * 100_000, "line 1: the row is nested too deeply"),
    ("a.jsonl", '{"messages": [{"role": "robot", "content": "a"}]}', "line 1: .*role 'robot'"),
    ("a.csv", "query,gold\na,1\n", "no header with a prompt column"),
    ("a.csv", "title\nprompt,answer\na,1\nb, c,2\n", "line 4: the row has 3 cells"),
    ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: check the row's quotes"),
    ("a.csv", "prompt,x\na,b,c\nquestion,answer\nd,e\n", "line 2: the row has 3 cells"),
    ("a.csv", "prompt;answer\na;3,5\n", "line 2: the comma in the answer '3,5'"),
    ("a.csv", "prompt,prompt\na,b\n", "two columns are named"),
    ("a.csv", "prompt\nCafé\n".encode("cp1252"), "Save it as UTF-8"),
    ("a.json", '{"prompt": {"0": "a", "1": "b"}}', 'orient="records"'),
    ("a.tsv", 'prompt\tanswer\n"a\t1\nb"\t2\n', "line 2: the quote may be text"),
    ("a.jsonl.gz", GOOD, "not a whole .gz file"),
    ("a.parquet", "PAR1", "not a whole Parquet file"),
    ("a.xlsx", "PK", "not a whole Excel workbook"),
    ("a.xls", "PK", "etude reads .jsonl"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[case[2] for case in BAD])
def test_a_bad_file_is_named_with_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message) as caught:
        read(tmp_path / name)
    assert name in str(caught.value)


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", GOOD + '{"prompt": "'), ("a.csv", "prompt\n")]
)
def test_an_oversized_row_is_refused(name, start, tmp_path):
    (tmp_path / name).write_text(start + "x" * (textfiles.MAX_ROW_CHARACTERS + 2_000_000))
    with pytest.raises(InputError, match="line 2: the row is longer than the limit"):
        read(tmp_path / name)


@pytest.mark.slow
@pytest.mark.parametrize("indent", [None, matrix.further(1)])
def test_a_large_file_is_streamed_not_held(indent, tmp_path):
    rows = [{"prompt": f"{n} " + "é" * 2000, "flag": True} for n in range(4000)]
    (tmp_path / "big.json").write_text(json.dumps(rows, indent=indent))  # 48 MB
    tracemalloc.start()
    tasks = TaskSet(
        [Part(DataSource("data.train", str(tmp_path / "big.json")), RowLayout())], ENCODER
    )
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 100 * len(rows)
    assert peak < 10_000_000  # a few batches, on their way to other processes
    assert (len(tasks), tasks.task(3999, 0).prompt) == (4000, rows[-1]["prompt"])


def test_parquet_objects_globs_and_folders(tmp_path):
    for number, row in enumerate(ROWS):
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist([row]), tmp_path / f"{number}.parquet"
        )
    (tmp_path / "README.md").write_text("not data")
    dataset = datasets.Dataset.from_list(ROWS)
    for given in (tmp_path, tmp_path / "*.parquet", dataset, dataset.to_iterable_dataset(), ROWS):
        assert read(given) == EXPECTED
    datasets.DatasetDict(train=dataset.select([0]), test=dataset).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved", split="test") == EXPECTED


def test_a_folder_of_splits_is_never_read_as_one_set(tmp_path):
    tiny.write_rows(tmp_path / "train-00.jsonl", ROWS[:1])
    tiny.write_rows(tmp_path / "test.jsonl", ROWS[1:])
    assert read(tmp_path) == EXPECTED[:1]
    assert read(tmp_path, "data.eval") == read(tmp_path, split="test") == EXPECTED[1:]
    with pytest.raises(InputError, match="has the splits test, train"):
        read(tmp_path, split="dev")
    with pytest.raises(InputError, match=r"data\.split is set, but"):
        read(tmp_path / "test.jsonl", split="test")


def test_hub_names_take_a_subset_and_a_split(tmp_path, monkeypatch):
    """The real `load_dataset`, on a folder laid out as a hub repository is."""
    tiny.write_rows(tmp_path / "a.jsonl", ROWS)
    tiny.write_rows(tmp_path / "b.jsonl", ROWS[1:])
    files = [{"split": "train", "path": "a.jsonl"}, {"split": "test", "path": "b.jsonl"}]
    card = {"configs": [{"config_name": "main", "data_files": files}]}
    (tmp_path / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    load = datasets.load_dataset

    def from_folder(name, *arguments, **keywords):
        assert name == "someone/sums"
        return load(str(tmp_path), *arguments, **keywords, cache_dir=tmp_path / ".cache")

    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    assert read("someone/sums", subset="main") == EXPECTED
    assert read("someone/sums", subset="main", split="train[:1]") == EXPECTED[:1]
    assert read("someone/sums", "data.eval", subset="main") == EXPECTED[1:]
    with pytest.raises(InputError, match=r"data\.subset"):
        read("someone/sums", subset="mian")


def test_columns_can_be_mapped(tmp_path):
    (tmp_path / "a.csv").write_text(CSV.replace("question,answer", "Query,Gold"))
    assert read(tmp_path / "a.csv", columns={"prompt": "query", "answer": "Gold"}) == EXPECTED
    with pytest.raises(InputError, match=r"line 2: data\.columns\.answer is 'Gld'"):
        read(tmp_path / "a.csv", columns={"prompt": "query", "answer": "Gld"})


def rows_of(given, **options):
    given = str(given) if hasattr(given, "exists") else given
    source = DataSource("data.train", given, **options)
    return [row for _, row in source.rows(RowLayout().known_columns)]


def cells_of(path, text):
    path.write_text(text)
    return [[*row.values()] for row in rows_of(path)]


TABLE = "| question | answer | solution |\n|---|---|---|\n| a | b | c |"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f'prompt,completion\nA table?,"So:\n{TABLE}"\n', [["A table?", f"So:\n{TABLE}"]]),
        ('prompt\n"So:\nquestion,answer\na,b"\n', [["So:\nquestion,answer\na,b"]]),
        ("prompt,gold\nquestion,answer\nb,2\n", [["question", "answer"], ["b", "2"]]),
        ("prompt,x\na,question;answer\nb,c;d\n", [["a", "question;answer"], ["b", "c;d"]]),
        ('answer, prompt\n1, "a, b"\n', [["1", "a, b"]]),
        ("prompt,completion\na, b\n", [["a", " b"]]),
        ("System,Linux\nquestion,answer\na,b\n", [["a", "b"]]),
        ("Problem,set 3\n\nid,question,answer\n1,a,b\n", [["1", "a", "b"]]),
        ('"Hamlet" quiz\nQuestion, week 3\nquestion;answer\na;b\n', [["a", "b"]]),
    ],
)
def test_the_header_is_the_first_line_that_can_be_one(text, expected, tmp_path):
    assert cells_of(tmp_path / "a.csv", text) == expected


def test_rows_above_the_header_are_not_skipped_in_silence(tmp_path, caplog):
    assert cells_of(tmp_path / "a.csv", "sep=;\n" + SEMICOLONS)
    assert not caplog.text
    assert cells_of(tmp_path / "a.csv", "query,gold\na,1\nquestion,answer\nb,2\n") == [["b", "2"]]
    assert "the 2 rows above line 3 are taken for a title" in caplog.text
    assert len(read(tmp_path / "a.csv", columns={"prompt": "query"})) == 3


def test_a_linked_subfolder_is_named_as_not_read(tmp_path, caplog):
    tiny.write_rows(tmp_path / "a.jsonl", ROWS)
    (tmp_path / "more").symlink_to(tmp_path)
    assert read(tmp_path) == EXPECTED
    assert "not read: more" in caplog.text


def test_a_row_that_repeats_the_header_is_not_skipped_in_silence(tmp_path, caplog):
    text = "prompt,answer\na,1\n\ufeffprompt,answer\nb,2\n"
    assert cells_of(tmp_path / "a.csv", text) == [["a", "1"], ["b", "2"]]
    assert "a.csv, line 3 repeats the header" in caplog.text


@pytest.mark.parametrize(
    ("cells", "note"),
    [
        (['"Hamlet" is by whom?', "b"], ""),
        (['"', "b"], ""),
        (['"Open', 'A 12" record?'], ""),
        (['"Yes, sir"', 'Say "a"'], ""),
        (['"Hamlet"', "b"], "as on line 2, are kept as text"),
    ],
)
def test_quotes_in_a_tsv_file_are_text(cells, note, tmp_path, caplog):
    text = "prompt\tanswer\n" + "".join(f"{cell}\t1\n" for cell in cells)
    assert cells_of(tmp_path / "a.tsv", text) == [[cell, "1"] for cell in cells]
    assert note in caplog.text if note else not caplog.text


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        ('prompt\tanswer\n"""Hamlet"" is by whom?"\t1\n', '"Hamlet" is by whom?'),
        ('prompt\tanswer\n"a, b"\t1\n', "a, b"),
        ('prompt\tanswer\n"a\nb"\t1\n', "a\nb"),
        ('"prompt"\t"answer"\n"a"\t1\n', "a"),
    ],
)
def test_a_spreadsheets_quoted_tsv_loses_its_quotes(text, cell, tmp_path):
    assert cells_of(tmp_path / "a.tsv", text) == [[cell, "1"]]


COMPRESS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".ZST": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("suffix", COMPRESS)
@pytest.mark.parametrize("name", ["clean.jsonl", "array.json", "title.csv", "tabs.tsv"])
def test_compressed_files_read_whole_or_not_at_all(name, suffix, tmp_path):
    data, path = FORMS[name].encode("utf-16"), tmp_path / (name + suffix)
    packed = COMPRESS[suffix](data[:20]) + COMPRESS[suffix](data[20:])  # as `cat` joins two
    path.write_bytes(packed)
    assert read(path) == read(tmp_path) == read(tmp_path / "*") == EXPECTED
    path.write_bytes(packed[:-3])
    with pytest.raises(InputError, match=f"{name}{suffix}: it is not a whole {suffix} file"):
        read(path)


def test_a_folder_reads_all_its_files_or_names_those_it_skips(tmp_path, caplog):
    first, second = LINES.splitlines()
    (tmp_path / "a.jsonl").write_text(first)
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(second.encode()))
    for name in ("README.md", "c.jsonl.7z", "d.arrow", "~$open.xlsx"):
        (tmp_path / name).write_text("x")
    assert read(tmp_path) == EXPECTED
    assert "2 of its files are not read: c.jsonl.7z, d.arrow" in caplog.text
    (tmp_path / "a.jsonl").rename(tmp_path / "train.jsonl")
    assert read(tmp_path) == EXPECTED[:1]
    assert "d.arrow, b.jsonl.gz" in caplog.text
    (tmp_path / "b.jsonl.gz").rename(tmp_path / "test.jsonl.gz")
    assert read(tmp_path, "data.eval") == EXPECTED[1:]


def test_documents_and_tools_may_be_compressed(tmp_path):
    (tmp_path / "book.txt.gz").write_bytes(gzip.compress(b"a b"))
    words = PlainTextSettings(prefix_words=1, continuation_words=1)
    assert rows_of(tmp_path, text=words) == [{"prompt": "a", "completion": " b"}]
    (tools := tmp_path / "tools.json.gz").write_bytes(gzip.compress(json.dumps(TOOLS).encode()))
    [part] = parts_of(DataSettings(train="addition", tools=str(tools)), RowLayout())
    assert part.layout.tools == TOOLS


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_a_workbook_reads_its_one_table_or_the_chosen_one(tmp_path, caplog):
    path, table = tmp_path / "a.xlsx", [["Question"], [], ["question", "answer"], *EXPECTED]
    workbook(path, Notes=[["Made in May"]], Sums=table)
    assert read(path) == read(tmp_path) == EXPECTED
    assert "sheet Notes: found no header" in caplog.text
    workbook(path, May=table[:-1], June=table)
    assert read(path, split="May") == EXPECTED[:1]
    with pytest.raises(InputError, match=r"has the sheets May, June\. Set data\.split"):
        read(path)
    workbook(path, Sums=[["query"], ["a"]])
    with pytest.raises(InputError, match="sheet Sums: found no header"):
        read(path)


@pytest.mark.parametrize(
    ("value", "style", "text"),
    [
        (72.0, "General", "72"),
        (0.1 + 0.7, "General", "0.8"),
        (1e-7, "0.00E+00", "0.0000001"),
        (1.5, "0.00", "1.50"),
        (1234.567, '#,##0.0"%"', "1234.567"),
        (0.07, "0%", "7%"),
        (0.5, "0.0%", "50.0%"),
        (date(2024, 2, 1), "dd/mm/yyyy", "2024-02-01"),
        (True, "General", "true"),
        ("a_x000D_\nb", "@", "a\nb"),
    ],
)
def test_a_cell_is_its_value_unrounded_as_text(value, style, text, tmp_path):
    book = workbook(path := tmp_path / "a.xlsx", Sums=[["prompt", "answer"], ["a", value]])
    book["Sums"]["B2"].number_format = style
    book.save(path)
    assert rows_of(path) == [{"prompt": "a", "answer": text}]


def test_a_formula_is_its_saved_value_and_is_refused_without_one(tmp_path):
    for name, cell in {"error.xlsx": "#DIV/0!", "a.xlsx": "=1+1"}.items():
        workbook(tmp_path / name, Sums=[["prompt", "answer"], ["a", cell]])
        with pytest.raises(InputError, match="sheet Sums, row 2: 'answer' is an error, or a form"):
            read(tmp_path / name)
    with (
        zipfile.ZipFile(tmp_path / "a.xlsx") as old,
        zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>2</v>", old.read(name)))
    assert read(tmp_path / "b.xlsx") == [("a", "2")]


def tool(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calling(name, argument):
    call = {"type": "function", "function": {"name": name, "arguments": {argument: "v"}}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    messages = [{"role": "user", "content": "Go."}, reply]
    return {
        "messages": messages,
        "tools": TOOLS,
        "extra_info": {argument: 1, "function": name},
        "note": None,
    }


TOOLS = [tool("paint", "colour"), tool("walk", "place")]
CALLS = [calling("paint", "colour"), calling("walk", "place")]


def through_arrow(form, table, folder):
    pyarrow.parquet.write_table(table, folder / "a.parquet")
    dataset = datasets.Dataset(table)
    if form == "saved":
        dataset.save_to_disk(folder / "saved")
    return {
        "parquet": folder / "a.parquet",
        "saved": folder / "saved",
        "dataset": dataset,
        "stream": dataset.to_iterable_dataset(),
        "table": table,
        "frame": table.to_pandas(),
    }[form]


ARROW_FORMS = ["parquet", "saved", "dataset", "stream", "table", "frame"]


@pytest.mark.parametrize("form", ARROW_FORMS)
def test_the_nulls_that_arrow_adds_are_not_trained(form, tmp_path):
    rows = rows_of(through_arrow(form, pyarrow.Table.from_pylist(CALLS), tmp_path))
    assert rows == CALLS
    [task] = pickle.loads(pickle.dumps(RowLayout().read("row 1", rows[0]).tasks))
    assert task.reply["tool_calls"][0]["function"]["arguments"] == {"colour": "v"}
    with pytest.raises(KeyError):  # or a template would find it defined
        task.tools[0]["function"]["parameters"]["properties"]["place"]
    assert task.columns["extra_info"]["place"] is None  # for a reward that indexes it
    with pytest.raises(KeyError):
        task.columns["extra_info"]["palce"]


def test_a_null_written_in_json_stays(tmp_path):
    rows = [{"prompt": "a", "extra_info": {"x": None}}]
    tiny.write_rows(tmp_path / "a.jsonl", rows)
    features = datasets.Features(prompt=datasets.Value("string"), extra_info=datasets.Json())
    dataset = datasets.Dataset.from_list(rows, features=features)
    dataset.to_parquet(tmp_path / "a.parquet")
    for given in (rows, dataset, tmp_path / "a.jsonl", tmp_path / "a.parquet"):
        assert rows_of(given) == rows


@pytest.mark.parametrize("form", ARROW_FORMS)
@pytest.mark.parametrize("kind", [numpy.float32, numpy.float16])
def test_a_narrow_float_has_the_digits_it_was_given(kind, form, tmp_path):
    numbers = pyarrow.array(numpy.array([0.1], kind))
    truth = pyarrow.StructArray.from_arrays([numbers], ["ground_truth"])
    table = pyarrow.table({"prompt": ["a"], "answer": numbers, "reward_model": truth})
    if form == "frame":  # pandas itself widens the floats inside a struct
        table = table.drop_columns("reward_model")
    for given in (through_arrow(form, table, tmp_path), [{"prompt": "a", "answer": kind(0.1)}]):
        assert read(given) == [("a", "0.1")]
        assert rows_of(given)[0]["answer"] == 0.1


def test_a_json_number_prints_as_written_and_is_still_a_float(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a", "answer": 1.50, "x": [2.5, NaN]}')
    [row] = pickle.loads(pickle.dumps(rows_of(tmp_path / "a.jsonl")))
    assert (str(row["answer"]), f"{row['answer']}", row["answer"] * 2) == ("1.50", "1.50", 3)
    assert json.dumps(row) == '{"prompt": "a", "answer": 1.5, "x": [2.5, NaN]}'
    assert type(row["x"][0]) is float


def test_a_frame_of_mixed_types_is_refused_with_the_fix():
    with pytest.raises(InputError, match="one type, or pass a list of rows"):
        read(pandas.DataFrame({"prompt": ["a", "b"], "answer": [1, "x"]}))
