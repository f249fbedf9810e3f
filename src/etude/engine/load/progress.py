"""Keep transformers' progress bars out of a command's output."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers


@contextmanager
def no_progress_bars_for_weights() -> Iterator[None]:
    """transformers would draw one at each load and save. Downloads keep theirs."""

    def hidden(factory: Any, arguments: Any, keywords: Any) -> Any:
        return factory(*arguments, **{**keywords, "disable": True})

    usual = transformers.logging.set_tqdm_hook(hidden)
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(usual)
