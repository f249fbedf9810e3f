"""What `csv`, `json`, pandas and pyarrow write reads back as the same tasks, or says why not."""

import csv
import json
import re
from decimal import Decimal

import pandas
import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from etude.data.read.files.sources import DataSource
from etude.data.read.layouts import RowLayout
from etude.errors import InputError

# Each example overwrites its file and clears the log.
examples = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])

PIECES = [*"a é好\"',;|\t\n\r\u2028\x85\\=", "\r\n", '""', "1.50", "question", "answer", "prompt"]
HEADERS = ["question", "answer", "prompt", "question,answer", "| question | answer |\n|-|-|\n"]
TEXT = st.lists(st.sampled_from(PIECES + HEADERS), min_size=1, max_size=5).map("".join)
CELL = (TEXT | st.sampled_from([*HEADERS, "007", "1e5", "NA"])).filter(re.compile(r"[^\s,]").search)
TABLES = st.sampled_from(
    [("prompt",), ("prompt", "completion"), ("id", "prompt", "completion"), ("prompt", "note")]
).flatmap(
    lambda names: st.lists(
        st.tuples(*[CELL] * len(names)).map(lambda cells: dict(zip(names, cells, strict=True))),
        min_size=1,
        max_size=4,
    )
)


def read(path):
    layout = RowLayout()
    rows = DataSource("data.train", str(path)).rows(layout.known_columns)
    return [task for origin, row in rows for task in layout.read(origin, row).tasks]


def assert_same(path, rows, *, line_breaks="(?!)"):
    """What matches `line_breaks` reads as a line feed."""
    rows = [{name: re.sub(line_breaks, "\n", cell) for name, cell in row.items()} for row in rows]
    found = [(t.prompt, t.reply and t.reply["content"], t.columns) for t in read(path)]
    assert found == [(row["prompt"], row.get("completion"), row) for row in rows]


def assert_table(path, rows, caplog, *, may_be_refused=None, may_differ=None):
    """Only a row that repeats the header, and what the caller allows, may read otherwise."""
    caplog.clear()
    causes = may_be_refused, may_differ
    kept = [row for row in rows if [c.strip().strip('"').strip() for c in row.values()] != [*row]]
    try:
        assert_same(path, rows, line_breaks="\r\n?")
    except InputError as error:
        if not any(cause and cause in f"{error} {caplog.text}" for cause in causes):
            raise
    except AssertionError:
        repeated = kept != rows and "repeats the header" in caplog.text
        if not (repeated or (may_differ and may_differ in caplog.text)):
            raise


def with_csv(rows, path, separator, quoting=csv.QUOTE_MINIMAL, encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, [*rows[0]], delimiter=separator, quoting=quoting)
        writer.writeheader()
        writer.writerows(rows)


def with_pandas(rows, path, separator):
    # With another line ending, Python 3.11's writer may leave a carriage return unquoted.
    pandas.DataFrame(rows).to_csv(path, sep=separator, lineterminator="\r\n")


def with_pyarrow(rows, path, separator):
    with pyarrow.output_stream(path) as file:
        options = pyarrow.csv.WriteOptions(delimiter=separator)
        pyarrow.csv.write_csv(pyarrow.Table.from_pylist(rows), file, options)


WRITERS = {
    "": with_csv,
    ".all": lambda *arguments: with_csv(*arguments, csv.QUOTE_ALL, "utf-16"),
    ".pandas": with_pandas,
    ".pyarrow": with_pyarrow,
}
PACKED = {".pandas": ["", ".gz", ".bz2", ".xz"], ".pyarrow": ["", ".gz", ".zst"]}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("separator", ",;\t|")
@examples
@given(rows=TABLES, data=st.data())
def test_separated_values(writer, separator, rows, data, tmp_path, caplog):
    packed = data.draw(st.sampled_from(PACKED.get(writer, [""])))
    path = tmp_path / f"a{writer}.{'tsv' if separator == chr(9) else 'csv'}{packed}"
    WRITERS[writer](rows, path, separator)
    text = "".join(cell for row in rows for cell in row.values())
    # Lines inside a quoted cell can pass for rows only if it holds a tab and a line break.
    split = separator == "\t" and "\t" in text and re.search("[\r\n]", text)
    refused = split and "the quote may be text"
    # One column shows no separator, and its header may be the title of a table below it.
    alone = len(rows[0]) == 1 and writer != ".pandas"
    if alone and separator in ";|" and "," in text:
        refused = "Put quotes around"
    titled = alone and len(re.findall("question|answer|prompt", text)) > 1
    assert_table(path, rows, caplog, may_be_refused=refused, may_differ=titled and "for a title")


@examples
@given(TABLES.filter(lambda rows: len(rows[0]) > 1))
def test_cells_joined_by_tabs(tmp_path, caplog, rows):
    rows = [{name: re.sub("[\t\r\n]", " ", cell) for name, cell in row.items()} for row in rows]
    lines = [rows[0], *(row.values() for row in rows)]
    (path := tmp_path / "a.tsv").write_text("".join("\t".join(line) + "\n" for line in lines))
    cells = [cell for row in rows for cell in row.values()]
    both = any(c.startswith('"') for c in cells) and any(c.endswith('"') for c in cells)
    refused, differs = both and "the quote may be text", both and "are taken off"
    assert_table(path, rows, caplog, may_be_refused=refused, may_differ=differs)


@settings(examples, max_examples=15)
@given(TABLES)
def test_workbooks(tmp_path, caplog, rows):
    pandas.DataFrame(rows).to_excel(tmp_path / "a.xlsx")
    formula = any(cell.startswith("=") for row in rows for cell in row.values())
    assert_table(tmp_path / "a.xlsx", rows, caplog, may_be_refused=formula and "a formula")


EXACT = {
    "lines.jsonl": lambda rows, path: path.write_text(
        "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    ),
    "indented.jsonl": lambda rows, path: path.write_text(
        "".join(json.dumps(row, indent=1) for row in rows)
    ),
    "array.json": lambda rows, path: path.write_text(json.dumps(rows, indent=2), "utf-16"),
    "pandas.json.bz2": lambda rows, path: pandas.DataFrame(rows).to_json(path, orient="records"),
    "pandas.jsonl.gz": lambda rows, path: pandas.DataFrame(rows).to_json(
        path, orient="records", lines=True, force_ascii=False
    ),
    "pandas.parquet": lambda rows, path: pandas.DataFrame(rows).to_parquet(path),
}


@pytest.mark.parametrize("name", EXACT)
@settings(examples, max_examples=15)
@given(rows=TABLES)
def test_json_and_parquet_are_never_refused(name, rows, tmp_path):
    EXACT[name](rows, tmp_path / name)
    assert_same(tmp_path / name, rows)


@pytest.mark.parametrize("name", [*EXACT, "a.csv", "a.xlsx"])
@settings(examples, max_examples=10)
@given(numbers=st.lists(st.decimals(-999, 999, places=3), min_size=1, max_size=4))
def test_numbers_keep_their_digits(name, numbers, tmp_path):
    rows, path = [{"prompt": "a", "answer": float(n)} for n in numbers], tmp_path / name
    tables = {"a.csv": pandas.DataFrame(rows).to_csv, "a.xlsx": pandas.DataFrame(rows).to_excel}
    tables[name](path) if name in tables else EXACT[name](rows, path)
    assert [Decimal(task.answer) for task in read(path)] == numbers


@examples
@given(st.lists(st.decimals(-999, 999, places=2), min_size=1, max_size=4))
def test_json_numbers_and_float32_print_as_written(tmp_path, numbers):
    lines = "".join(f'{{"prompt": "a", "answer": {number}}}\n' for number in numbers)
    (tmp_path / "a.jsonl").write_text(lines)
    assert [str(t.columns["answer"]) for t in read(tmp_path / "a.jsonl")] == [*map(str, numbers)]
    answers = pyarrow.array(map(float, numbers), pyarrow.float32())
    table = pyarrow.table({"prompt": ["a"] * len(numbers), "answer": answers})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert [Decimal(task.answer) for task in read(tmp_path / "a.parquet")] == numbers


@examples
@given(st.lists(st.dictionaries(st.sampled_from("xyz"), TEXT, min_size=1), min_size=1, max_size=4))
def test_tool_calls_in_parquet_have_their_own_arguments(tmp_path, calls):
    def row(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        return {"messages": [{"role": "user", "content": "Go."}, reply]}

    pandas.DataFrame(map(row, calls)).to_parquet(tmp_path / "a.parquet")
    replies = [task.reply for task in read(tmp_path / "a.parquet")]
    assert [reply["tool_calls"][0]["function"]["arguments"] for reply in replies] == calls
