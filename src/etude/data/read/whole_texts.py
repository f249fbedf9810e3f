"""Rows that are one text, with no prompt and no chat template, which SFT trains on whole."""

import re
from dataclasses import replace

from etude.data.images.placing import refuse_marks
from etude.data.read.cells import as_text, column_of, lookup, present
from etude.data.read.layouts import RowLayout
from etude.data.read.messages import holds_messages
from etude.data.read.row import Row
from etude.episode import Task
from etude.errors import InputError

_PART_OF_A_PROMPT = re.compile(
    r"query|(user[\W_]?)?input|human|sys(tem)?([\W_]?(prompt|message))?|tools"
)


class WholeTextLayout(RowLayout):
    """A row that has a `text` and no prompt is trained on whole. Any other is read as usual."""

    takes_weights = True

    @property
    def known_columns(self) -> set[str]:
        return super().known_columns | {"text"}

    def _tasks(self, row: Row) -> list[Task]:
        if mapped := "text" in row.columns:
            name, text = row.find("text")
        else:
            name, text = "text", lookup(row.cells, "text")
            if not present(text) or _has_prompt_or_reply(row):
                return super()._tasks(row)
        if text is None:
            return []
        if holds_messages(text):
            raise InputError(f"'{name}' holds a conversation. Name the column 'messages'.")
        row.take(name)
        for key in row.unused():
            if not mapped and _PART_OF_A_PROMPT.fullmatch(column_of(key)):
                row.strictness.refuse(
                    f"'{name}' would be trained on as a whole text, without '{key}'. Name the "
                    "prompt and the reply with data.columns.prompt and data.columns.completion, "
                    f"or set data.columns.text={name} to leave it out."
                )
        task = whole_text(self, row, "", as_text(text, name))
        marks = self._row_weights(row, label_is_class=True)
        return [] if row.skipped_by else [replace(task, weight=self._weight(row, marks, {}))]


def _has_prompt_or_reply(row: Row) -> bool:
    found = (row.find(part)[1] is not None for part in ("prompt", "completion"))
    return "prompt" in row.columns or any(found)


def whole_text(layout: RowLayout, row: Row, start: str, rest: str) -> Task:
    """The task for a text of which only `rest` is trained on."""
    if layout.system or layout.tools:
        raise InputError(
            "the row is a whole text, which has no place for data.system or data.tools. Remove "
            "that, or give the row a 'prompt'."
        )
    if row.gallery:
        if row.gallery.images:
            raise InputError(
                "the row has an image, which only a prompt can hold. Add a 'prompt', such as "
                "'Describe it.', with the text as its reply."
            )
        refuse_marks([start + rest], row.strictness.refuse)
    reply, source = {"role": "assistant", "content": rest}, row.source()
    return Task(start, reply=reply, columns=row.cells, origin=row.origin, source=source, whole=True)
