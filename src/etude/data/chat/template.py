"""One model's view of a task: its chat template, its token ids and its end tokens."""

import os
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import jinja2

from etude.data.chat.replies import THINK_CLOSE, THINK_OPEN, split_thinking
from etude.data.chat.special import SpecialText
from etude.data.read.messages import THINKING_FIELDS
from etude.episode import Episode, Message, Task
from etude.errors import InputError, first_line

_MARK = "ETUDEREPLY"  # stands in for a reply, to show what a template puts after one
_THINKING_READS = ("reasoning_content", "message.thinking")
MARGIN = 4096  # tokens; cutting a text changes none that lie so far before the cut


class Template:
    def __init__(
        self,
        name: str,
        tokenizer: Any,
        *,
        chat: bool = True,
        options: Mapping[str, Any] | None = None,
        end_ids: Iterable[int] = (),
        context: int | None = None,
        opening: str = "",
        special_tokens: bool = False,
    ) -> None:
        """`opening` starts every reply. With `special_tokens`, data may hold such tokens."""
        self._own_opening = opening
        self.name, self.tokenizer, self.context = name, tokenizer, context
        self.chat = chat and bool(tokenizer.chat_template)
        self._options = dict(options or {})
        added = tokenizer.added_tokens_decoder
        special = {i for i, token in added.items() if token.special} | {*tokenizer.all_special_ids}
        self._hidden_ids = special - {
            i for i, token in added.items() if token.content in (THINK_OPEN, THINK_CLOSE)
        }
        self._special = SpecialText(tokenizer, () if special_tokens else self._hidden_ids)
        candidates = [self._end_of_turn(), tokenizer.eos_token_id, *end_ids]
        ends = [token for token in candidates if token is not None]
        if not ends:
            raise InputError(f"{name} has no end token. Set its tokenizer's eos_token.")
        self.end_id: int = ends[0]  # what closes a reply
        self.stop_ids: frozenset[int] = frozenset(ends)
        self._end_text: str = tokenizer.decode([self.end_id])

    def mentions(self, word: str) -> bool:
        return self.chat and word in str(self.tokenizer.chat_template)

    def variables(self) -> set[str]:
        """The names that the chat template uses, as against its text and its objects' fields."""
        given = self.tokenizer.chat_template if self.chat else ""
        source = "".join(given.values()) if isinstance(given, dict) else given
        tokens = [t[1:] for t in jinja2.Environment().lex(source) if t[1] != "whitespace"]
        return {
            text for (_, last), (kind, text) in pairwise(tokens) if kind == "name" and last != "."
        }

    def _end_of_turn(self) -> int | None:
        """The special token that the template puts after a reply; configs often leave it out."""
        if not self.chat:
            return None
        task = Task("Hello", origin=f"The chat template of {self.name}")
        after = self._apply(task, {"role": "assistant", "content": _MARK}).partition(_MARK)[2]
        return next(
            (token for token in self._special.encode(after) if token in self._hidden_ids), None
        )

    def _escaped(self, task: Task) -> Task:
        parts = {name: getattr(task, name) for name in ("prompt", "system", "tools", "reply")}
        return replace(task, **self._special.escape(parts))

    def has_special_text(self, task: Task) -> bool:
        texts = [message["content"] for message in (*task.messages, task.reply) if message]
        return bool(self._special.escape(texts) != texts)

    def ignores(self, task: Task, role: str, field: str) -> bool:
        """Whether a task reads the same without a field of that role's messages."""

        def without(message: Message) -> Message:
            return {k: v for k, v in message.items() if (message["role"], k) != (role, field)}

        bare = replace(task, prompt=[*map(without, task.messages)])
        try:
            reply = task.reply and without(task.reply)
            return not self.chat or self._apply(bare, reply) == self._apply(task, task.reply)
        except InputError:  # it insists on the field
            return False

    def count(self, text: str) -> int:
        """The tokens in a text from the data."""
        return len(self._special.encode(self._special.escape(text)))

    def _apply(self, task: Task, reply: Message | None = None) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                [*task.messages, reply] if reply else task.messages,
                tools=task.tools,
                add_generation_prompt=reply is None,
                tokenize=False,
                **self._options,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                f"{task.origin}: the chat template of {self.name} refuses this conversation. "
                f"({first_line(error)})"
            ) from error
        return text

    def prompt_text(self, task: Task) -> str:
        return self._opened(task)[0]

    def opens_thinking(self, task: Task) -> bool:
        """Whether the chat template itself ends its prompt inside a think tag."""
        return self.chat and bool(_opening(self._rendered(task)))

    def _opened(self, task: Task) -> tuple[str, str]:
        """The prompt, and the end of it that counts as the start of the reply."""
        text, own = self._rendered(task), self._own_opening
        tag = _opening(text) if self.chat else ""
        if tag and own.startswith(THINK_OPEN):
            own = own.removeprefix(THINK_OPEN).lstrip("\n")
        return text + own, tag + own

    def _rendered(self, task: Task) -> str:
        calls = any("tool_calls" in m for m in (*task.messages, task.reply or {}))
        for word, used in (("tools", task.tools), ("tool_calls", calls)):
            if used and not self.mentions(word):
                raise InputError(
                    f"{task.origin}: the row has {word}, which {self.name} would never see. "
                    "Use a model whose chat template supports them, or set data.chat_template."
                )
        if self.chat:
            return self._apply(task)
        if [m["role"] for m in task.messages] not in (["user"], ["system", "user"]):
            raise InputError(
                f"{task.origin}: a conversation of several turns needs a chat template, and "
                f"{self.name} is used without one. Set data.chat_template to a chat model's name."
            )
        return "\n\n".join(message["content"] for message in task.messages)

    def prompt_ids(self, task: Task) -> tuple[int, ...]:
        return self._prompt_ids(self.prompt_text(self._escaped(task)))

    def _prompt_ids(self, text: str) -> tuple[int, ...]:
        # A template writes its own BOS.
        return tuple(self._special.encode(text, bos=not self.chat))

    def reply_text(self, task: Task, prompt: str) -> tuple[str, bool]:
        """What the model should write after `prompt`, and whether an end token follows it."""
        assert task.reply is not None
        reply = dict(task.reply)
        apart = [reply.pop(key, None) for key in THINKING_FIELDS]
        written = reply["content"]
        if reasoning := next(filter(None, apart), None):
            written = f"{THINK_OPEN}\n{reasoning}\n{THINK_CLOSE}\n\n{written}"
        thinking, answer = split_thinking(written)
        thinking = thinking.strip()
        # A trace that was cut short gets no end token, or the model would learn to quit.
        ends = answer is not None
        if not self.chat:
            return written, ends

        # Some templates mark thinking in a way of their own, and take it only as a field.
        own_marks = not self.mentions(THINK_CLOSE) and any(map(self.mentions, _THINKING_READS))
        rendered = task.reply
        if thinking and own_marks and answer is not None:
            rendered = (
                reply | {"content": answer.lstrip()} | dict.fromkeys(THINKING_FIELDS, thinking)
            )
        text = self._as_rendered(task, rendered, prompt) if ends else None
        # Counted, as a short thought may also be part of the answer.
        if thinking and text and text.count(thinking) < written.count(thinking):
            text = None
        if thinking and (prompt.rstrip().endswith(THINK_CLOSE) or (own_marks and text is None)):
            raise InputError(
                f"{task.origin}: the reply has thinking, which the chat template of {self.name} "
                "leaves no place for. Try data.template_options.enable_thinking=true."
            )
        if text is None:
            text = _with_think_tags(written, prompt) + self._tool_calls(task, reply, prompt)
        for call in reply.get("tool_calls", []):
            if str(call["function"].get("name")) not in text:
                raise InputError(
                    f"{task.origin}: the chat template of {self.name} leaves out the reply's tool "
                    "call. Set data.chat_template to one that writes it."
                )
        return text, ends

    def _as_rendered(self, task: Task, reply: Message, prompt: str) -> str | None:
        """The template's own rendering of a reply, if that follows on from the prompt."""
        whole = self._apply(task, reply)
        own = whole[len(prompt) :]
        ended = "tool_calls" in reply or self._end_text in own
        closed = split_thinking(_opening(prompt) + own)[1] is not None
        return self._before_end(own) if whole.startswith(prompt) and ended and closed else None

    def _tool_calls(self, task: Task, reply: Message, prompt: str) -> str:
        if "tool_calls" not in reply:
            return ""
        whole = self._apply(task, {**reply, "content": _MARK})
        if _MARK in whole:
            return self._before_end(whole.partition(_MARK)[2])
        return self._before_end(whole[len(os.path.commonprefix([whole, prompt])) :])  # noqa: RUF071

    def _before_end(self, text: str) -> str:
        """A tool call may close with a token of its own, which stays."""
        return text.rpartition(self._end_text)[0] if self._end_text in text else text.rstrip()

    def _start_of(self, text: str, limit: int | None) -> str:
        """Enough of a text to pass `limit`, as tokenizing takes over 100 bytes a character."""
        size = 8 * ((limit or 0) + MARGIN)
        while limit and size < len(text):
            if len(self._special.encode(text[:size])) > limit + MARGIN:
                return text[:size]
            size *= 2
        return text

    def encode(self, task: Task, *, with_reply: bool, limit: int | None = None) -> Task:
        """A prompt or a reply of over `limit + MARGIN` tokens may be encoded only that far."""
        escaped = self._escaped(task)
        whole, opening = self._opened(escaped)
        prompt = self._start_of(whole, limit)
        prompt_ids, reply_ids = self._prompt_ids(prompt), []
        if with_reply:
            reply, ends = self.reply_text(escaped, whole)
            reply = self._start_of(reply, limit)
            # Encoded in place where that leaves the prompt's ids alone: some tokenizers treat the
            # start of a text specially.
            joint = self._prompt_ids(prompt + reply)
            clean = joint[: len(prompt_ids)] == prompt_ids
            reply_ids = [*joint[len(prompt_ids) :]] if clean else self._special.encode(reply)
            if ends and not self.stop_ids.intersection(reply_ids[-1:]):
                reply_ids.append(self.end_id)
        return replace(task, prompt_ids=prompt_ids, reply_ids=tuple(reply_ids), opening=opening)

    def decode(self, task: Task, ids: Sequence[int]) -> str:
        """A completion as rewards and people read it. Nothing is ever encoded from this."""
        shown = [i for i in ids if i not in self._hidden_ids and i not in self.stop_ids]
        return task.opening + str(self.tokenizer.decode(shown))

    def past_thinking(self, tokens: int, episode: Episode) -> bool:
        """Whether a closing think tag, which may take a token a byte, ended `tokens` ago."""
        end = max(0, len(episode.completion_ids) - tokens)
        last = episode.completion_ids[max(0, end - len(THINK_CLOSE)) : end]
        return THINK_CLOSE in self.tokenizer.decode(last)

    def thinking_length(self, episode: Episode) -> int:
        """The completion's tokens up to the end of its thinking, which may never come."""
        ids, tags = episode.completion_ids, episode.text.count(THINK_CLOSE)
        if split_thinking(episode.text)[1] is None:
            return len(ids)

        def closed(length: int) -> bool:
            return self.decode(episode.task, ids[:length]).count(THINK_CLOSE) >= tags

        return bisect_left(range(len(ids)), True, key=closed) if tags else 0


def _opening(prompt: str) -> str:
    return prompt[prompt.rfind(THINK_OPEN) :] if prompt.rstrip().endswith(THINK_OPEN) else ""


def _with_think_tags(written: str, prompt: str) -> str:
    """A reply as it reads after the prompt: its thinking is opened once, and closed."""
    thought = THINK_CLOSE in written or split_thinking(written)[1] is None
    if _opening(prompt) and thought:
        return written.lstrip().removeprefix(THINK_OPEN).lstrip("\n")
    if _opening(prompt):
        return f"{THINK_CLOSE}\n\n{written}"
    return f"{THINK_OPEN}\n{written}" if thought and THINK_OPEN not in written else written
