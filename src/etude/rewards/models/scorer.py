"""What the rewards that run a model of their own have in common."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from etude.data.chat.replies import THINK_CLOSE, THINK_OPEN
from etude.data.chat.special import SpecialText
from etude.episode import Task
from etude.errors import first_line

Job = TypeVar("Job", bound=Hashable)


def prompt_text(task: Task) -> str:
    """With no template, and without the system prompt, which is addressed to the policy."""
    return "\n\n".join(m["content"] for m in task.messages if m["role"] != "system")


def special_text(tokenizer: Any) -> SpecialText:
    """Guards every special token but the think tags, which samples hold as text."""
    added = tokenizer.added_tokens_decoder.items()
    guarded = [i for i, t in added if t.special and t.content not in (THINK_OPEN, THINK_CLOSE)]
    return SpecialText(tokenizer, guarded)


def run_once_each(
    jobs: Iterable[Job], run: Callable[[list[Job]], list[float]]
) -> dict[Job, float | str]:
    """Each distinct job's value, or why it has none.

    Run twice, equal samples could differ by rounding, which GRPO would scale up into advantages.
    """
    distinct = [*dict.fromkeys(jobs)]
    try:
        values = run(distinct) if distinct else []
    except Exception as error:  # a kernel may fail in any way, and the run should be saved
        return dict.fromkeys(distinct, first_line(error))
    return {
        job: value if math.isfinite(value) else f"its model gave {value}. Try precision=fp32."
        for job, value in zip(distinct, values, strict=True)
    }
