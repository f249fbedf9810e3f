"""Join a row's history, prompt and reply, which may be in several columns, into a conversation."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

from etude.data.read import code_prompts
from etude.data.read.cells import as_text, column_of, decoded, passages, present, within_depth
from etude.data.read.messages import gist, holds_messages, question_end, read_messages, role_of
from etude.data.read.names import USUAL_COLUMNS
from etude.data.read.row import CODE_COLUMNS, IMAGE_COLUMNS, Row
from etude.episode import Message
from etude.errors import InputError


class Conversation:
    def __init__(self, row: Row, *, needs_prompt: bool) -> None:
        gallery, prompt = row.gallery, read_prompt(row)
        if prompt is None and needs_prompt:
            raise no_prompt(row)
        prompt = prompt or ""
        history = _history(row.spare.get("history")) if isinstance(prompt, str) else None
        if history is not None:
            row.take("history")
        asking = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        turns = [*(history or ()), *asking]
        self.has_history = bool(history)
        self.in_prompt_column = row.find("prompt")[0] == "prompt"  # whose turns are only context
        self.reply_start = 0  # the number of turns before a reply that has a column of its own
        column, completion = row.find("completion")
        if turns[-1]["role"] != "assistant":
            if reply := _reply(row, column, completion):
                self.reply_start, turns = len(turns), _with_reply(row, turns, reply, column)
        elif self.in_prompt_column:
            raise InputError(
                "'prompt' ends with an assistant message, and etude cannot continue one. "
                "If that message is the whole reply, name the column 'messages'."
            )
        self.turns = gallery.placed(turns, row.strictness.refuse) if gallery else turns
        # The first turn, if the row has it as plain text.
        self.text_prompt = prompt if isinstance(prompt, str) and not history else None
        if gallery:
            if gallery.images and self.text_prompt is not None:
                self.text_prompt = self.turns[0]["content"]
            image_columns = {*IMAGE_COLUMNS, column_of(row.columns.get("images", "images"))}
            if not gallery.images and image_columns & {*map(column_of, row.cells)}:
                row.counts["no image"] += 1

    def reply_positions(self, *, needs_reply: bool, last_reply: bool) -> list[int]:
        """The indices of the turns that could be trained on or sampled, which may include the end.

        With `last_reply`, only those that answer the last question count.
        """
        turns = self.turns
        positions = [number for number, turn in enumerate(turns) if turn["role"] == "assistant"]
        only_context = not self.reply_start and (self.in_prompt_column or self.has_history)
        has_reply = needs_reply and positions and not only_context
        if turns[-1]["role"] != "assistant" and not has_reply:
            positions.append(len(turns))  # a prompt that awaits its reply
        positions = [n for n in positions if any(turn["role"] != "system" for turn in turns[:n])]
        if positions and needs_reply and (self.in_prompt_column or last_reply):
            start = self.reply_start or question_end(turns[: positions[-1]])
            positions = [number for number in positions if number >= start]
        if not positions:
            raise InputError("the conversation has no user message to reply to.")
        # A history's turns have no answer by which a sample could be scored.
        return positions[-1:] if self.has_history and not needs_reply else positions


def no_prompt(row: Row) -> InputError:
    return InputError(
        f"the row has no prompt, or an empty one. Its columns are {row.column_names}. "
        "Name one 'prompt', or set data.columns.prompt."
    )


def read_prompt(row: Row) -> str | list[Message] | None:
    name, value = row.find("prompt")
    if value is None:
        return None
    row.take(name)
    context = ""
    if "context" in row.columns:
        context = "".join(f"{text}\n\n" for text in passages(row.take(row.find("context")[0])))
    if holds_messages(value):
        turns = _messages(row, value)
        if question := next((turn for turn in turns if turn["role"] == "user"), None):
            question["content"] = context + question["content"]
        return turns
    if name in ("messages", "conversations"):
        raise InputError(f"'{name}' must be a list of messages with a role and a content.")
    texts = [context + as_text(value, name)]
    if name == "instruction" and present(row.cells.get("input")) and "input" not in row.used:
        texts.append(as_text(row.take("input"), "input"))
    elif _is_code(row):
        return code_prompts.full_prompt(texts[0], name, row.take)
    if name == "instruction" and isinstance(row.spare.get("context"), str | Real):
        texts.append(as_text(row.take("context")))
    return "\n\n".join(texts)


def _history(value: Any) -> list[Message] | None:
    """Alpaca's earlier turns: pairs of a prompt and its reply, or messages. None if neither."""
    turns = decoded(value)
    if not isinstance(turns, list):
        return None
    if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in turns):
        roles = ("user", "assistant")
        turns = [{"role": r, "content": pair[n]} for pair in turns for n, r in enumerate(roles)]
    with suppress(InputError):
        if all(isinstance(turn, Mapping) for turn in turns):
            return read_messages(turns)
    return None


def _is_code(row: Row) -> bool:
    return not CODE_COLUMNS.isdisjoint(key.strip().lower() for key in row.cells)


def _messages(row: Row, value: Any) -> list[Message]:
    turns = within_depth(decoded(value)) if isinstance(value, str) else value
    turns = [*map(row.without_ignored, turns)]
    turns = [*map(row.gallery.marked, turns)] if row.gallery else turns
    messages = read_messages(turns, row.strictness.refuse)
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        if isinstance(given := call["function"]["arguments"], Mapping) and None in given.values():
            row.counts["null arguments"] += 1
    return messages


def _reply(row: Row, column: str, completion: Any) -> list[Message]:
    blanks = (isinstance(row.cells.get(name), str) for name in USUAL_COLUMNS["completion"])
    if not column and _is_code(row) and not any(blanks):
        completion = code_prompts.solution(row.take)
    if holds_messages(completion):
        row.take(column)
        return _messages(row, completion)
    if completion is None or (column != "completion" and isinstance(completion, list | Mapping)):
        return []
    row.take(column)
    reply = {"role": "assistant", "content": as_text(completion, column)}
    if present(thinking := row.take("reasoning_content")):
        reply["reasoning_content"] = thinking
    return [reply]


def _with_reply(row: Row, turns: list[Message], reply: list[Message], column: str) -> list[Message]:
    if reply[0]["role"] in ("assistant", "tool"):
        return turns + reply
    if not (whole := continued(turns, reply)):
        row.strictness.refuse(
            f"'{column}' has a prompt of its own, which is not the row's. To use that one, set "
            f"data.columns.prompt={column}."
        )
    return whole or turns + reply


def continued(prompt: Sequence[Message], reply: Sequence[Message]) -> list[Message] | None:
    """One conversation from a prompt and a reply that may repeat its last turns, or all of it.

    It is None if the two ask different things. The messages may be as they were stored.
    """
    prompt_start, reply_start = (int(role_of(turns[0]) == "system") for turns in (prompt, reply))
    if prompt_start and reply_start and gist(prompt[0]) != gist(reply[0]):
        return None
    system = reply[:reply_start] or prompt[:prompt_start]
    before, after = prompt[prompt_start:], reply[reply_start:]
    known, repeated = [*map(gist, before)], [*map(gist, after)]
    for asked in (known, known[: question_end(before)]):  # the prompt may end with another reply
        for start in range(len(asked)):
            if asked[start:] == repeated[: len(asked) - start]:
                return [*system, *before[:start], *after]
    return None if before and role_of(before[-1]) == "user" else [*system, *before, *after]
