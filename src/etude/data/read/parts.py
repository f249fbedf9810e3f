"""From the `[data]` settings to the data sets that they name, each with its layout."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from etude.config.tables.data import DataSettings, ImageSettings, MixSettings, PlainTextSettings
from etude.data.read.cells import column_of
from etude.data.read.files.plaintext import cut
from etude.data.read.files.sources import DataSource
from etude.data.read.files.textfiles import Rows, read_json
from etude.data.read.layouts import RowLayout, WholeTextLayout
from etude.data.read.messages import read_tools
from etude.data.read.pairs import LabelledLayout, PairLayout
from etude.data.read.row import Row
from etude.episode import Task
from etude.errors import InputError

# What a method that trains on the data's replies needs of a row.
Replies = Literal["one", "one or whole", "pairs", "labelled"]

_LAYOUTS: dict[Replies | None, type[RowLayout]] = {
    None: RowLayout,
    "one": RowLayout,
    "one or whole": WholeTextLayout,
    "pairs": PairLayout,
    "labelled": LabelledLayout,
}
# The parts of `data.columns` that only some of them read.
PARTS: dict[str, tuple[Replies | None, ...]] = {
    "completion": (None, "one", "one or whole", "labelled"),
    "text": ("one or whole",),
    "chosen": ("pairs", "labelled"),
    "rejected": ("pairs", "labelled"),
    "label": ("labelled",),
}
_WORTH_CACHING = 1 << 20  # bytes


@dataclass(frozen=True)
class Part:
    """One data set: the only one, or a named one in a mix."""

    source: DataSource
    layout: RowLayout
    name: str | None = None
    weight: float | None = None
    text: PlainTextSettings | None = None  # how to cut its rows, if they are documents
    together: bool = False  # a row's turns are one task
    # Whether the model would read a pair's sides alike.
    alike: Callable[[Task], bool] | None = field(default=None, repr=False)

    def rows(self) -> Rows:
        if self.text:
            return cut(self.source.rows([self.text.column.lower()]), self.text)
        return self.source.rows(self.layout.known_columns)

    def read(self, origin: str, given: Any) -> Row:
        row = self.layout.read(origin, given)
        if self.alike and any(task.rejected and self.alike(task) for task in row.tasks):
            row.counts["alike"] += 1
            row.tasks = []
        if self.name:
            row.tasks = [replace(task, source=self.name) for task in row.tasks]
        return row


def cache_key(parts: Sequence[Part]) -> str | None:
    """Identify the rows and how they are read. It is None for rows that are not cached."""
    checksums = [part.source.checksums() for part in parts]
    if not all(checksums) or sum(sum(sizes.values()) for sizes in checksums) < _WORTH_CACHING:
        return None
    return repr([parts, [part.source.name for part in parts], checksums])


def _parts(
    data: DataSettings,
    *,
    validation: bool,
    replies: Replies | None,
    withheld: Collection[str] = (),
    needs_prompt: bool = True,
    sees: bool = False,
) -> list[Part]:
    key, given, split, subset = "data.train", data.train, data.split, data.subset
    if validation:
        key, split = "data.eval", data.eval_split
        given = data.train if data.eval is None else data.eval
        same = isinstance(given, str) and isinstance(data.train, str) and given == data.train
        subset = data.eval_subset or (data.subset if same else None)
    if type(given) is not dict:  # a mix of one data set, which has no name
        given = {None: MixSettings.model_construct(path=given, split=split, subset=subset)}
    tools: Any = data.tools
    if isinstance(tools, str):
        tools = [tool for _, tool in read_json(Path(tools))]
    every_turn, together = data.turns != "last", data.turns == "together"
    if together and not replies:
        raise InputError(
            "data.turns=together is for training on a conversation's own replies, as SFT does. To "
            "sample a reply at every turn, set data.turns=all."
        )
    tools, ignored = read_tools(tools), sorted({*map(column_of, data.ignore or ())})
    parts = []
    for name, table in given.items():
        source = DataSource(
            key if name is None else f"{key}.{name}",
            table.path,
            table.split,
            table.subset,
            documents=bool(data.text),
            undecoded=sees and not data.text,
            whole_texts=replies == "one or whole",
        )
        layout = _LAYOUTS[replies](
            columns=data.columns | table.columns,
            system=data.system if table.system is None else table.system,
            tools=tools,
            every_turn=every_turn,
            needs_reply=bool(replies),
            withheld=withheld,
            needs_prompt=needs_prompt,
            images=(data.images or ImageSettings()) if sees else None,
            ignored=ignored,
            strict=data.strict,
        )
        parts.append(Part(source, layout, name, table.weight, data.text, together))
    return parts


training_parts = partial(_parts, validation=False)
validation_parts = partial(_parts, validation=True)
