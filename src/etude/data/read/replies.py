"""The kinds of replies that a method may need from its rows, and the layout that reads each."""

from typing import Literal

from etude.data.read.layouts import RowLayout
from etude.data.read.pairs import LabelledLayout, PairLayout
from etude.data.read.whole_texts import WholeTextLayout

Replies = Literal["one", "one or whole", "pairs", "labelled"]

LAYOUTS: dict[Replies | None, type[RowLayout]] = {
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
