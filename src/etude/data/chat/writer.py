"""Conversations as text: put in the form that a chat template takes, rendered and checked."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import jinja2

from etude.data.chat.losses import LossCheck
from etude.data.chat.probes import ANSWER, LATER, QUESTION, Renderer, Tools, said
from etude.data.chat.thinking import ThinkingMarks
from etude.data.chat.tools import in_call_order, paired, tool_additions
from etude.data.refusals import Strictness
from etude.episode import Message

# In Jinja, so that training and the saved model's template run the same code.
_ADDITIONS = Path(__file__).with_name("additions.jinja").read_text(encoding="utf-8")


class Writer:
    def __init__(
        self,
        name: str,
        tokenizer: Any,
        options: Mapping[str, Any] | None = None,
        *,
        sees: bool = False,
        strict: bool = True,
    ) -> None:
        self.strictness = Strictness(strict)
        self.raw = Renderer(name, tokenizer, dict(options or {}), sees=sees)
        self.renderer = replace(self.raw, adapt=self._adapt)
        self.given_tools = self.given_developer = False  # in any conversation so far

    @cached_property
    def thinking(self) -> ThinkingMarks:
        return ThinkingMarks.find(self.raw)

    @cached_property
    def tool_additions(self) -> dict[str, Any]:
        return tool_additions(self.raw)

    @cached_property
    def check(self) -> LossCheck:
        return LossCheck(self.raw, self.thinking, self.strictness.refuse)

    def text(self, messages: list[Message], tools: Tools, *, prompt: bool, origin: str) -> str:
        """Refuses a conversation of which the template loses a part."""
        write = partial(self.renderer.render, prompt=prompt, origin=origin)
        kind = "prompt" if prompt else "conversation"
        ordered = in_call_order(messages, origin, self.strictness.refuse)
        return self.check.text(kind, write, ordered, tools, origin)

    @cached_property
    def _knows_developer(self) -> bool:
        """Not if it drops the message, or writes the role as it would any unknown word."""
        question, system = said("user", QUESTION), said("system", ANSWER)
        alone, unknown, second = (
            self.raw.attempt([*before, said(role, LATER), question])
            for before, role in (([], "developer"), ([], "stranger"), ([system], "developer"))
        )
        echoed = alone.lower() == unknown.lower().replace("stranger", "developer")
        return LATER in alone and LATER in second and ANSWER in second and not echoed

    def _adapt(self, messages: list[Message], tools: Tools) -> tuple[list[Message], str]:
        messages = [*map(self.thinking.adapt, messages)]
        used = bool(tools) or any("tool_calls" in m or m["role"] == "tool" for m in messages)
        developer = any(message["role"] == "developer" for message in messages)
        self.given_tools |= used
        self.given_developer |= developer
        preamble = self._preamble(tools=used, developer=developer)
        return paired(messages) if used else messages, preamble

    def _preamble(self, *, tools: bool, developer: bool) -> str:
        """What must run before the template, for conversations that have those."""
        adds = self.tool_additions if tools else {}
        if developer and not self._knows_developer:
            adds = adds | {"developer": True}
        if not adds:
            return ""
        adds = adds | {"parts": self.raw.reads_parts}
        return f"{{%- set etude_adds = {adds!r} %}}\n{_ADDITIONS}"

    def variables(self) -> set[str]:
        """The names that the chat template uses, as against its text and its objects' fields."""
        given = self.raw.tokenizer.chat_template
        source = "".join(given.values()) if isinstance(given, dict) else given
        tokens = [t[1:] for t in jinja2.Environment().lex(source) if t[1] != "whitespace"]
        pairs = pairwise(tokens)
        return {text for (_, last), (kind, text) in pairs if kind == "name" and last != "."}

    def defaults(self, options: Mapping[str, Any]) -> str:
        """Lines that make options the template's defaults."""
        plain = json.loads(json.dumps(options, default=str))
        return "".join(
            f"{{%- set {key} = {key} if {key} is defined and {key} is not none else {value!r} %}}\n"
            for key, value in plain.items()
            if key in self.variables()
        )

    def exported(self, *, whole: bool = False) -> Any:
        """The chat template with which transformers alone renders what this has rendered.

        If `whole`, it renders whatever this could have.
        """
        given, start = self.raw.tokenizer.chat_template, self.defaults(self.raw.options)
        tools, developer = whole or self.given_tools, whole or self.given_developer
        start += self._preamble(tools=tools, developer=developer)
        if isinstance(given, dict):
            return {name: start + source for name, source in given.items()}
        return start + given
