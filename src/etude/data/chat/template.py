"""One model's view of a task: its chat template, its token ids and its end tokens."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from etude.data.chat.calls import CallSyntax
from etude.data.chat.markup import Markup
from etude.data.chat.probes import IMAGE, Tools
from etude.data.chat.replies import THINK_CLOSE, THINK_OPEN, split_thinking
from etude.data.chat.special import SpecialText, any_of, in_strings
from etude.data.chat.targets import ReplyTarget, with_think_tags
from etude.data.chat.thinking import ThinkingMarks
from etude.data.chat.tools import in_call_order
from etude.data.chat.turns import TurnEnds
from etude.data.chat.writer import Writer
from etude.data.images.image import shown_in
from etude.data.images.processor import ImageExpansion, ImageProcessor
from etude.episode import Message, Task
from etude.errors import InputError

MARGIN = 4096  # tokens; cutting a text changes none that lie so far before the cut


@dataclass(frozen=True)
class _Reencoder:
    """A task's `encoder`. A deep copy of the task shares it, and a pickle leaves it out."""

    template: "Template"
    with_reply: bool

    def __call__(self, task: Task) -> Task:
        return self.template.of(task).encode(task, with_reply=self.with_reply and bool(task.reply))

    def __deepcopy__(self, memo: object) -> "_Reencoder":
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
        self._opening = opening
        self.name, self.tokenizer, self.context = name, tokenizer, context
        self.chat = chat and bool(tokenizer.chat_template)
        self.images = images if self.chat else None
        self.writer = Writer(name, tokenizer, options, sees=bool(self.images), strict=strict)
        self.strictness = self.writer.strictness
        self._guards = not special_tokens
        added = tokenizer.added_tokens_decoder
        special = {i for i, token in added.items() if token.special} | {*tokenizer.all_special_ids}
        tags = {i for i, token in added.items() if token.content in (THINK_OPEN, THINK_CLOSE)}
        self._hidden_ids = special - tags
        self._special = SpecialText(tokenizer, () if special_tokens else self._hidden_ids)
        declared = [token for token in (tokenizer.eos_token_id, *end_ids) if token is not None]
        probed = self.writer.raw if self.chat else None
        self.ends = TurnEnds(probed, self._special, self._hidden_ids, declared)
        if not self.ends.ids:
            raise InputError(f"{name} has no end token. Set its tokenizer's eos_token.")
        self.end_id: int = self.ends.answer  # what closes an answer
        self.stop_ids: frozenset[int] = self.ends.ids

    def of(self, task: Task) -> "Template":
        """The template that encodes a task: a whole text takes no chat format."""
        return self._for_whole_texts if task.whole else self

    @cached_property
    def _for_whole_texts(self) -> "Template":
        same: dict[str, Any] = {"context": self.context, "special_tokens": not self._guards}
        return Template(self.name, self.tokenizer, chat=False, end_ids=self.stop_ids, **same)

    @cached_property
    def thinking(self) -> ThinkingMarks:
        return self.writer.thinking if self.chat else ThinkingMarks()

    @cached_property
    def call_syntax(self) -> CallSyntax:
        syntax = CallSyntax.find(self.writer.renderer, self.thinking.header, self.ends.before)
        if not syntax:
            raise InputError(
                f"The chat template of {self.name} does not write tool calls in a form that "
                "etude can read back. Set data.chat_template to one that does."
            )
        return syntax

    @cached_property
    def markup(self) -> Markup:
        return Markup(self.writer.renderer, self.thinking, self._hidden_ids)

    def variables(self) -> set[str]:
        return self.writer.variables() if self.chat else set()

    def exported(self, *, whole: bool = False) -> Any:
        """The chat template to save with the model."""
        return self.writer.exported(whole=whole) if self.chat else self.tokenizer.chat_template

    def defaults_to(self, options: Mapping[str, Any]) -> bool:
        """Whether the template was saved with these options, and is not given others."""
        given = self.writer.renderer.options
        if not self.chat or any(options.get(key, value) != value for key, value in given.items()):
            return False
        lines = self.writer.defaults(options).splitlines()
        return all(line in self.tokenizer.get_chat_template() for line in lines)

    def escaped(self, task: Task) -> Task:
        """The task with stand-ins for its images, and for text that spells a special token."""
        parts = {name: getattr(task, name) for name in ("prompt", "system", "tools", "reply")}
        if task.tools and self._guards and self.chat and not isinstance(task.prompt, str):
            parts["prompt"] = [  # results read as they do in an episode
                self.markup.defuse(m, tools=True) if m["role"] == "tool" else m for m in task.prompt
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

    def _apply(self, task: Task, reply: Message | None = None) -> str:
        messages = [*task.messages, reply] if reply else task.messages
        return self.writer.text(messages, task.tools, prompt=not reply, origin=task.origin)

    def prompt_text(self, task: Task) -> str:
        return self.opened(self._rendered(task))[0]

    def opens_thinking(self, task: Task) -> bool:
        """Whether the chat template itself ends its prompt inside a thought."""
        return self.chat and bool(self.thinking.opening(self._rendered(task)))

    def opened(self, text: str) -> tuple[str, str]:
        """Add the opening to a prompt. Also return the part that counts as the reply's start."""
        opening = self._opening
        tag = self.thinking.opening(text) if self.chat else ""
        if tag and opening.startswith(THINK_OPEN):
            opening = opening.removeprefix(THINK_OPEN).lstrip("\n")
        return text + (opening if tag else self.thinking.from_tags(opening)), tag + opening

    def _rendered(self, task: Task) -> str:
        if self.chat:
            return self._apply(task)
        calls = any("tool_calls" in m for m in (*task.messages, task.reply or {}))
        *before, last = (message["role"] for message in task.messages)
        if calls or task.tools or last != "user" or {*before} - {"system", "developer"}:
            self.require_chat(task.origin)
        return "\n\n".join(message["content"] for message in task.messages)

    def require_chat(self, origin: str) -> None:
        if not self.chat:
            raise InputError(
                f"{origin}: Several turns need a chat template, as do tools, and {self.name} is "
                "used without one. Set data.chat_template to a chat model's name."
            )

    def prompt_ids(self, task: Task) -> tuple[int, ...]:
        text = self.prompt_text(self.escaped(task))
        return self._prompt_ids(text, self._expansions(task, text))

    def _in_order(self, task: Task) -> Task:
        if not any(message["role"] == "tool" for message in task.messages):
            return task
        ordered = in_call_order(task.messages, task.origin, self.strictness.refuse)
        return replace(task, prompt=ordered, prompt_ids=())

    def _expansions(self, task: Task, prompt: str) -> list[ImageExpansion]:
        if not (self.images and task.images):
            return []
        expansions = [*map(self.images.expand, shown_in(self._in_order(task)))]
        if expansions and (places := prompt.count(self.images.placeholder)) != len(expansions):
            raise InputError(
                f"{task.origin}: the prompt has {len(expansions)} images, but the chat template of "
                f"{self.name} writes {places}. Put them in the user's messages, or set "
                "data.chat_template."
            )
        return expansions

    def _prompt_ids(self, text: str, expansions: Sequence[ImageExpansion]) -> tuple[int, ...]:
        if self.images and expansions:
            ids = self._special.encode(self.images.expanded(text, expansions))
            return self.images.with_patches(ids, expansions)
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
        ordered = self._in_order(task)
        target = ReplyTarget(self.writer.renderer, self.thinking, self.ends, ordered, prompt)

        def write(replies: list[Message], _: Tools) -> str:
            return target.text(*replies)

        return self.writer.check.text("reply", write, [task.reply], None, task.origin), ends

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
        escaped = self.escaped(task)
        whole, opening = self.opened(self._rendered(escaped))
        prompt, expansions = self._start_of(whole, limit), self._expansions(task, whole)
        prompt_ids, reply_ids = self._prompt_ids(prompt, expansions), []
        if with_reply:
            reply, ends = self.reply_text(escaped, whole)
            reply = self._start_of(reply, limit)
            # Encoded in place where that leaves the prompt's ids alone: some tokenizers treat the
            # start of a text specially.
            joint = self._prompt_ids(prompt + reply, expansions)
            clean = joint[: len(prompt_ids)] == prompt_ids
            reply_ids = [*joint[len(prompt_ids) :]] if clean else self._special.encode(reply)
            if ends and not self.stop_ids.intersection(reply_ids[-1:]):
                calls = task.reply and task.reply.get("tool_calls")
                reply_ids.append(self.ends.call if calls else self.end_id)
        if not prompt_ids and task.whole:  # with no BOS, nothing predicts its first token
            prompt_ids, reply_ids = tuple(reply_ids[:1]), reply_ids[1:]
        ids: dict[str, Any] = {"prompt_ids": prompt_ids, "reply_ids": tuple(reply_ids)}
        return replace(task, **ids, opening=opening, encoder=_Reencoder(self, with_reply))

    def decode(self, task: Task, ids: Sequence[int]) -> str:
        """A completion as rewards and people read it. Nothing is ever encoded from this."""
        if self.thinking.custom:
            return self.markup.shown(self.tagged(task.opening, ids))
        shown = [i for i in ids if i not in self._hidden_ids and i not in self.stop_ids]
        return task.opening + str(self.tokenizer.decode(shown))

    def tagged(self, opening: str, ids: Sequence[int]) -> str:
        return self.markup.tagged(opening, [i for i in ids if i not in self.stop_ids])
