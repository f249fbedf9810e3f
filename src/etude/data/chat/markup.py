"""Markup apart from text: in what a model writes, and in what a tool or a game says to it."""

import re
from collections.abc import Collection
from functools import cache

from etude.data.chat.probes import ANSWERING, CALLING, FOLLOW_UP, RESULT, TAG, TOOLS, Renderer
from etude.data.chat.replies import THINK_CLOSE, THINK_OPEN
from etude.data.chat.special import SpecialText, any_of
from etude.data.chat.thinking import ThinkingMarks
from etude.episode import Message
from etude.hiding import in_strings


class Markup:
    def __init__(self, renderer: Renderer, marks: ThinkingMarks, hidden: Collection[int]) -> None:
        """`hidden` are the special tokens, which no reader of a reply is shown."""
        self._renderer, self._marks = renderer, marks
        tokenizer = renderer.tokenizer
        added = {i: token.content for i, token in tokenizer.added_tokens_decoder.items()}
        # Many tokens of markup are not marked as special, and some added tokens are plain words.
        tokens = {
            i
            for i, text in added.items()
            if i in hidden
            or TAG.fullmatch(text)
            or (len(text.strip()) > 2 and not text.isalnum() and renderer.mentions(text))
        }
        self._incoming = SpecialText(tokenizer, tokens)
        # Think tags count however they are spelt, as rewards cannot tell the difference.
        thinks = {i for i in tokens if added[i] in (THINK_OPEN, THINK_CLOSE)}
        self.written = SpecialText(tokenizer, tokens - thinks)
        self._hidden = any_of(text for i, text in added.items() if i in hidden)
        self._tags = cache(self._find_tags)

    def shown(self, text: str) -> str:
        """Tagged text without the markup that only frames it."""
        return str(self.written.unescape(self._hidden.sub("", self._marks.without_headers(text))))

    def defuse(self, message: Message, *, tools: bool) -> Message:
        """A message in which nothing can pass for markup.

        A token is spelt out in ordinary ones. A tag that the template itself writes in ordinary
        tokens has no other spelling, so it gets a space after its bracket.
        """
        spelt = self._tags(tools)

        def defuse(text: str) -> str:
            whole = text.encode(errors="replace").decode()  # tokenizers refuse half a character
            return spelt.sub(lambda tag: f"{tag[0][0]} {tag[0][1:]}", self._incoming.escape(whole))

        return {key: in_strings(defuse, value) for key, value in message.items()}

    def _find_tags(self, tools: bool) -> re.Pattern[str]:
        turns = [CALLING, RESULT] * tools + [ANSWERING, FOLLOW_UP]
        text = self._renderer.after_question(*turns, tools=TOOLS if tools else None)
        return any_of(TAG.findall(text))
