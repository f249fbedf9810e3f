"""One model's view of a task: its chat template, its token ids and its end tokens."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from etude.data.chat.calls import CallSyntax, ParsedReply
from etude.data.chat.markup import Markup
from etude.data.chat.probes import (
    ANSWERING,
    IMAGE,
    LATER,
    QUESTION,
    RESULT,
    TOOLS,
    Tools,
    said,
)
from etude.data.chat.replies import THINK_CLOSE, THINK_OPEN, split_thinking
from etude.data.chat.special import SpecialText, any_of, in_strings
from etude.data.chat.targets import ReplyTarget, with_think_tags
from etude.data.chat.thinking import ThinkingMarks
from etude.data.chat.tools import in_call_order
from etude.data.chat.turns import Bridge, TurnEnds, named
from etude.data.chat.writer import Writer
from etude.data.images.image import shown_in
from etude.data.images.processor import ImageProcessor, Sight
from etude.episode import Episode, Message, Task
from etude.errors import InputError

MARGIN = 4096  # tokens; cutting a text changes none that lie so far before the cut


@dataclass(frozen=True)
class _Again:
    """A task's `encoder`. It is shared by a copy of the task, and stays behind if that is sent."""

    template: "Template"
    with_reply: bool

    def __call__(self, task: Task) -> Task:
        return self.template.of(task).encode(task, with_reply=self.with_reply and bool(task.reply))

    def __deepcopy__(self, memo: object) -> "_Again":
        return self

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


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
        strict: bool = True,
        images: ImageProcessor | None = None,
    ) -> None:
        """`opening` starts every reply. With `special_tokens`, data may hold such tokens."""
        self._own_opening = opening
        self.name, self.tokenizer, self.context = name, tokenizer, context
        self.chat = chat and bool(tokenizer.chat_template)
        self.images = images if self.chat else None
        self._writer = Writer(name, tokenizer, options, sees=bool(self.images), strict=strict)
        self.strictness = self._writer.strictness
        self._renderer = self._writer.renderer
        self._guards = not special_tokens
        added = tokenizer.added_tokens_decoder
        special = {i for i, token in added.items() if token.special} | {*tokenizer.all_special_ids}
        self._hidden_ids = special - {
            i for i, token in added.items() if token.content in (THINK_OPEN, THINK_CLOSE)
        }
        self._special = SpecialText(tokenizer, () if special_tokens else self._hidden_ids)
        declared = [token for token in (tokenizer.eos_token_id, *end_ids) if token is not None]
        probed = self._writer.raw if self.chat else None
        self._ends = TurnEnds(probed, self._special, self._hidden_ids, declared)
        if not self._ends.ids:
            raise InputError(f"{name} has no end token. Set its tokenizer's eos_token.")
        self.end_id: int = self._ends.answer  # what closes an answer
        self.stop_ids: frozenset[int] = self._ends.ids

    def of(self, task: Task) -> "Template":
        return self._for_whole_texts if task.whole else self

    @cached_property
    def _for_whole_texts(self) -> "Template":
        own: dict[str, Any] = {"context": self.context, "special_tokens": not self._guards}
        return Template(self.name, self.tokenizer, chat=False, end_ids=self.stop_ids, **own)

    @cached_property
    def _thinking(self) -> ThinkingMarks:
        return self._writer.thinking if self.chat else ThinkingMarks()

    @cached_property
    def _calls(self) -> CallSyntax:
        syntax = CallSyntax.find(self._renderer, self._thinking.header, self._ends.before)
        if not syntax:
            raise InputError(
                f"The chat template of {self.name} does not write tool calls in a form that "
                "etude can read back. Set data.chat_template to one that does."
            )
        return syntax

    @cached_property
    def _markup(self) -> Markup:
        return Markup(self._renderer, self._thinking, self._hidden_ids)

    def variables(self) -> set[str]:
        return self._writer.variables() if self.chat else set()

    def exported(self, *, whole: bool = False) -> Any:
        """The chat template to save with the model."""
        return self._writer.exported(whole=whole) if self.chat else self.tokenizer.chat_template

    def defaults_to(self, options: Mapping[str, Any]) -> bool:
        """Whether the template was saved with these options, and is not given others."""
        if not self.chat or any(options.get(k, v) != v for k, v in self._renderer.options.items()):
            return False
        lines = self._writer.defaults(options).splitlines()
        return all(line in self.tokenizer.get_chat_template() for line in lines)

    def _escaped(self, task: Task) -> Task:
        parts = {name: getattr(task, name) for name in ("prompt", "system", "tools", "reply")}
        if task.tools and self._guards and self.chat and not isinstance(task.prompt, str):
            parts["prompt"] = [  # results read as they do in an episode
                self._markup.defuse(m, tools=True) if m["role"] == "tool" else m
                for m in task.prompt
            ]
        if task.images and self.images:
            mark = partial(any_of(task.images).sub, IMAGE)
            parts["prompt"] = in_strings(mark, parts["prompt"])
        return replace(task, **self._special.escape(parts), prompt_ids=())

    def has_special_text(self, task: Task) -> bool:
        texts = [message["content"] for message in (*task.messages, task.reply) if message]
        return bool(self._special.escape(texts) != texts)

    def ignores(self, task: Task, role: str, field: str) -> bool:
        """Whether a task reads the same without a field of that role's messages."""

        def without(message: Message) -> Message:
            return {k: v for k, v in message.items() if (message["role"], k) != (role, field)}

        bare = replace(task, prompt=[*map(without, task.messages)], prompt_ids=())
        try:
            reply = task.reply and without(task.reply)
            return not self.chat or self._apply(bare, reply) == self._apply(task, task.reply)
        except InputError:  # it insists on the field
            return False

    def count(self, text: str) -> int:
        """The tokens in a text from the data."""
        return len(self._special.encode(self._special.escape(text)))

    def _apply(self, task: Task, reply: Message | None = None) -> str:
        messages = [*task.messages, reply] if reply else task.messages
        return self._writer.text(messages, task.tools, prompt=not reply, origin=task.origin)

    def prompt_text(self, task: Task) -> str:
        return self._opened(self._rendered(task))[0]

    def opens_thinking(self, task: Task) -> bool:
        """Whether the chat template itself ends its prompt inside a thought."""
        return self.chat and bool(self._thinking.opening(self._rendered(task)))

    def _opened(self, text: str) -> tuple[str, str]:
        """A prompt with the opening, and the end of it that counts as the start of the reply."""
        own = self._own_opening
        tag = self._thinking.opening(text) if self.chat else ""
        if tag and own.startswith(THINK_OPEN):
            own = own.removeprefix(THINK_OPEN).lstrip("\n")
        return text + (own if tag else self._thinking.from_tags(own)), tag + own

    def _rendered(self, task: Task) -> str:
        if self.chat:
            return self._apply(task)
        calls = any("tool_calls" in m for m in (*task.messages, task.reply or {}))
        if calls or task.tools:
            raise InputError(
                f"{task.origin}: the row has {'tool_calls' if calls else 'tools'}, which "
                f"{self.name} would never see. Use a model whose chat template supports them, or "
                "set data.chat_template."
            )
        *before, last = (message["role"] for message in task.messages)
        if last != "user" or {*before} - {"system", "developer"}:
            raise InputError(
                f"{task.origin}: a conversation of several turns needs a chat template, and "
                f"{self.name} is used without one. Set data.chat_template to a chat model's name."
            )
        return "\n\n".join(message["content"] for message in task.messages)

    def prompt_ids(self, task: Task) -> tuple[int, ...]:
        text = self.prompt_text(self._escaped(task))
        return self._prompt_ids(text, self._sights(task, text))

    def _in_order(self, task: Task) -> Task:
        if not any(message["role"] == "tool" for message in task.messages):
            return task
        ordered = in_call_order(task.messages, task.origin, self.strictness.refuse)
        return replace(task, prompt=ordered, prompt_ids=())

    def _sights(self, task: Task, prompt: str) -> list[Sight]:
        if not (self.images and task.images):
            return []
        sights = [*map(self.images.sight, shown_in(self._in_order(task)))]
        if sights and (places := prompt.count(self.images.placeholder)) != len(sights):
            raise InputError(
                f"{task.origin}: the prompt has {len(sights)} images, but the chat template of "
                f"{self.name} writes {places}. Put them in the user's messages, or set "
                "data.chat_template."
            )
        return sights

    def _prompt_ids(self, text: str, sights: Sequence[Sight]) -> tuple[int, ...]:
        if self.images and sights:
            ids = self._special.encode(self.images.expanded(text, sights))
            return self.images.with_patches(ids, sights)
        # A template writes its own BOS.
        return tuple(self._special.encode(text, bos=not self.chat))

    def reply_text(self, task: Task, prompt: str) -> tuple[str, bool]:
        """What the model should write after `prompt`, and whether an end token follows it."""
        assert task.reply is not None
        written = with_think_tags(task.reply)
        # A trace that was cut short gets no end token, or the model would learn to quit.
        ends = split_thinking(written)[1] is not None
        if not self.chat:
            return written, ends
        target = ReplyTarget(
            self._renderer, self._thinking, self._ends, self._in_order(task), prompt
        )

        def write(replies: list[Message], _: Tools) -> str:
            return target.text(*replies)

        return self._writer.check.text("reply", write, [task.reply], None, task.origin), ends

    def _start_of(self, text: str, limit: int | None) -> str:
        """Enough of a text to pass `limit`, as tokenizing takes over 100 bytes a character."""
        size = 8 * ((limit or 0) + MARGIN)
        while limit and size < len(text):
            if len(self._special.encode(text[:size])) > limit + MARGIN:
                return text[:size]
            size *= 2
        return text

    def far_over(self, text: str, limit: int) -> bool:
        """Whether a text's start alone has over `limit` tokens, so the rest need not be encoded."""
        return len(self._start_of(text, limit)) < len(text)

    def encode(self, task: Task, *, with_reply: bool, limit: int | None = None) -> Task:
        """A prompt or a reply of over `limit + MARGIN` tokens may be encoded only that far."""
        escaped = self._escaped(task)
        whole, opening = self._opened(self._rendered(escaped))
        prompt, sights = self._start_of(whole, limit), self._sights(task, whole)
        prompt_ids, reply_ids = self._prompt_ids(prompt, sights), []
        if with_reply:
            reply, ends = self.reply_text(escaped, whole)
            reply = self._start_of(reply, limit)
            # Encoded in place where that leaves the prompt's ids alone: some tokenizers treat the
            # start of a text specially.
            joint = self._prompt_ids(prompt + reply, sights)
            clean = joint[: len(prompt_ids)] == prompt_ids
            reply_ids = [*joint[len(prompt_ids) :]] if clean else self._special.encode(reply)
            if ends and not self.stop_ids.intersection(reply_ids[-1:]):
                calls = task.reply and task.reply.get("tool_calls")
                reply_ids.append(self._ends.call if calls else self.end_id)
        if not prompt_ids and task.whole:  # with no BOS, nothing predicts its first token
            prompt_ids, reply_ids = tuple(reply_ids[:1]), reply_ids[1:]
        ids: dict[str, Any] = {"prompt_ids": prompt_ids, "reply_ids": tuple(reply_ids)}
        return replace(task, **ids, opening=opening, encoder=_Again(self, with_reply))

    def decode(self, task: Task, ids: Sequence[int]) -> str:
        """A completion as rewards and people read it. Nothing is ever encoded from this."""
        if self._thinking.own:
            return self._markup.shown(self._tagged(task.opening, ids))
        shown = [i for i in ids if i not in self._hidden_ids and i not in self.stop_ids]
        return task.opening + str(self.tokenizer.decode(shown))

    def _tagged(self, opening: str, ids: Sequence[int]) -> str:
        return self._markup.tagged(opening, [i for i in ids if i not in self.stop_ids])

    def past_thinking(self, tokens: int, episode: Episode) -> bool:
        """Whether a closing think tag, which may take a token a byte, ended `tokens` ago."""
        end = max(0, len(episode.completion_ids) - tokens)
        ids, close = episode.completion_ids, self._thinking.close
        if close not in self.tokenizer.decode(ids[max(0, end - len(close)) : end]):
            return False
        turn = episode.segments(episode.branches[-1])[-1]  # an earlier one's tag does not count
        if close not in self.tokenizer.decode((ids := ids[turn.tokens.start : end])[-len(close) :]):
            return False
        # A template's own mark may close other things too.
        return not self._thinking.own or THINK_CLOSE in self.decode(turn.task, ids)

    def replies(self, episode: Episode) -> list[Episode]:
        """Each of a played episode's replies as an episode of its own, with its text."""
        parts = (part for branch in episode.branches for part in episode.segments(branch))
        alone = (episode.excerpt(part) for part in parts if part.tokens)
        return [replace(own, text=self.decode(own.task, own.completion_ids)) for own in alone]

    def thinking_length(self, episode: Episode) -> int:
        """The completion's tokens up to the end of its thinking, which may never come."""
        ids, tags = episode.completion_ids, episode.text.count(THINK_CLOSE)
        if split_thinking(episode.text)[1] is None:
            return len(ids)

        def closed(length: int) -> bool:
            return self.decode(episode.task, ids[:length]).count(THINK_CLOSE) >= tags

        return bisect_left(range(len(ids)), True, key=closed) if tags else 0

    def parse(self, task: Task, ids: Sequence[int], *, opening: str, cut: bool) -> ParsedReply:
        """One sampled turn as a message. Calls are looked for only if the task has tools."""
        split = self._calls.split_thinking if task.tools else split_thinking
        thought, answer = split(self._tagged(opening, ids))
        answer, calls, faults, places = answer or "", list[Message](), list[str](), list[int]()
        if task.tools:
            answer, calls, faults, places = self._calls.extract(answer, task.tools, cut=cut)
            awaits = self._ends.call != self._ends.answer and self._ends.call in ids[-1:]
            # Taken for an answer, it would end the episode, and its arguments might be rewarded.
            if not (calls or faults) and (awaits or self._calls.attempted(answer, task.tools)):
                answer, faults, places = "", ["The tool call is not in the form shown."], [0]
        parts = {
            "reasoning_content": self._markup.shown(thought).strip(),
            "tool_calls": self._markup.written.unescape(calls),
        }
        message = said("assistant", self._markup.shown(answer).strip())
        message |= {name: part for name, part in parts.items() if part}
        return ParsedReply(message, tuple(faults), tuple(places))

    def bridge(
        self, task: Task, ids: Sequence[int], reply: Message, messages: Sequence[Message]
    ) -> Bridge:
        """What follows a turn's sampled `ids`, which parse as `reply`, to show it `messages`."""
        # Of the task, only its system message and its tools can bear on a later turn's form.
        system = [m for m in task.messages[:1] if m["role"] == "system"]
        frame = Task([*system, said("user", QUESTION)], tools=task.tools, origin=task.origin)
        defused = [self._markup.defuse(m, tools=bool(task.tools)) for m in named(messages, reply)]

        def write(heard: list[Message], _: Tools) -> str:
            return self._ends.following(self._renderer, self._escaped(frame), heard)

        text = self._writer.check.text("bridge", write, defused, None, task.origin)
        end, rest = self._ends.split(text)
        rest, opening = self._opened(rest)
        closing = ""
        if not self.stop_ids.intersection(ids[-1:]):
            # Thinking that a prompt opened shows only in the reply.
            text = self._tagged(THINK_OPEN * ("reasoning_content" in reply), ids)
            closing = self._thinking.gap * (split_thinking(text)[1] is None)
        return Bridge(tuple(self._ends.join(ids, closing, end, rest)), opening)

    def as_text(self, task: Task, text: str) -> str:
        """An environment's text, made safe to put in one of the task's messages."""
        safe = self._markup.defuse({"content": text}, tools=bool(task.tools)) if self.chat else {}
        return str(safe.get("content", text))

    def defused(self, task: Task) -> Task:
        """With all that answers the policy's turns as mere text, as `bridge` would show it."""
        messages, spoken = [], False
        for message in task.messages:
            role = message["role"]
            spoken |= role == "assistant"
            if role == "tool" or (spoken and role != "assistant"):
                message = self._markup.defuse(message, tools=bool(task.tools) or role == "tool")
            messages.append(message)
        return replace(task, prompt=messages, prompt_ids=())

    def tool_format_note(self) -> str | None:
        """Once it has been given tools, if the default format stands in for its own."""
        return self._writer.tools.note(self.name) if self._writer.given_tools else None

    def check_turns(self, role: str = "user") -> None:
        """Refuse a template in which that role's message cannot follow a sampled turn."""
        self._check_bridge(said(role, LATER), None)

    def check_tools(self) -> None:
        """Refuse a template whose calls cannot be read back, or followed by their results."""
        self._check_bridge(RESULT, TOOLS)

    def _check_bridge(self, message: Message, tools: Tools) -> None:
        if not self.chat:
            raise InputError(
                f"Several turns need a chat template, and {self.name} is used without one. Set "
                "data.chat_template to a chat model's name."
            )
        task = Task("Hello", tools=tools, origin="env")
        self.parse(task, [], opening="", cut=False)
        self.bridge(task, [self.end_id], ANSWERING, [message])
