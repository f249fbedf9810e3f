"""From the `[data]` settings to the data sets that they name, each with its layout."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from etude.config.tables import DataSettings, ImageSettings, PlainTextSettings
from etude.data.read.files.plaintext import cut
from etude.data.read.files.sources import DataSource
from etude.data.read.files.textfiles import read_json
from etude.data.read.layouts import Reading, RowLayout
from etude.data.read.messages import read_tools
from etude.errors import InputError


@dataclass(frozen=True)
class Part:
    """One data set: the only one, or a named one in a mix."""

    source: DataSource
    layout: RowLayout
    name: str | None = None
    weight: float | None = None
    text: PlainTextSettings | None = None  # how to cut its rows, if they are documents
    together: bool = False  # a row's turns are one task

    def readings(self) -> Iterator[Reading]:
        if self.text:
            source = replace(self.source, documents=True)
            rows = cut(source.rows([self.text.column.lower()]), self.text)
        else:
            source = replace(self.source, undecoded=bool(self.layout.images))
            rows = source.rows(self.layout.known_columns)
        for origin, row in rows:
            reading = self.layout.read(origin, row)
            if self.name:
                reading.tasks = [replace(task, source=self.name) for task in reading.tasks]
            yield reading


def training_parts(
    data: DataSettings,
    *,
    needs_reply: bool,
    withheld: Collection[str] = (),
    needs_prompt: bool = True,
    sees: bool = False,
) -> list[Part]:
    source = DataSource("data.train", data.train, data.split, data.subset)
    return _parts(source, data, needs_reply, withheld, needs_prompt, sees)


def validation_parts(
    data: DataSettings,
    *,
    needs_reply: bool,
    withheld: Collection[str] = (),
    needs_prompt: bool = True,
    sees: bool = False,
) -> list[Part]:
    given = data.train if data.eval is None else data.eval
    same = isinstance(given, str) and isinstance(data.train, str) and given == data.train
    subset = data.eval_subset or (data.subset if same else None)
    source = DataSource("data.eval", given, data.eval_split, subset)
    return _parts(source, data, needs_reply, withheld, needs_prompt, sees)


def _parts(
    source: DataSource,
    data: DataSettings,
    needs_reply: bool,
    withheld: Collection[str],
    needs_prompt: bool,
    sees: bool,
) -> list[Part]:
    tools: Any = data.tools
    if isinstance(tools, str):
        tools = [tool for _, tool in read_json(Path(tools))]
    every_turn, together = data.turns != "last", data.turns == "together"
    if together and not needs_reply:
        raise InputError(
            "data.turns=together is for training on a conversation's own replies, as SFT does. To "
            "sample a reply at every turn, set data.turns=all."
        )
    layout = RowLayout(
        data.columns,
        data.system,
        read_tools(tools),
        every_turn,
        needs_reply,
        withheld,
        needs_prompt,
        (data.images or ImageSettings()) if sees else None,
    )
    if type(source.given) is not dict:
        return [Part(source, layout, text=data.text, together=together)]
    return [
        Part(
            DataSource(f"{source.key}.{name}", own.path, own.split, own.subset),
            replace(
                layout,
                columns=data.columns | own.columns,
                system=data.system if own.system is None else own.system,
            ),
            name,
            own.weight,
            data.text,
            together,
        )
        for name, own in source.given.items()
    ]
