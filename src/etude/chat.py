"""Replies from an OpenAI-compatible chat endpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from etude.endpoint import Endpoint, EndpointSettings
from etude.errors import EndpointError, InputError, did_you_mean
from etude.replies import THINK_CLOSE, THINK_OPEN

_PATH = "chat/completions"
_CUT_SHORT = ("length", "content_filter", "abort", "error")


@dataclass(frozen=True)
class Reply:
    text: str  # with any thinking, in think tags
    truncated: bool
    tokens: int  # 0 if the server does not say
    tool_calls: Sequence[Any]


class Chat:
    def __init__(
        self, key: str, settings: EndpointSettings, model: str | None, extra: Mapping[str, Any]
    ) -> None:
        """`extra` is added to every request."""
        self._endpoint, self.model, self._extra = Endpoint(key, settings), model, extra
        self._limit_name = "max_tokens"
        for name in sorted(extra.keys() & {"messages", "model", "n", "stream"}):
            raise InputError(f"{self._endpoint.prefix}extra_body cannot set '{name}'. Remove it.")

    def probe(self, body: Mapping[str, Any]) -> Reply:
        """Settle the model's name, and send one request."""
        self._find_model()
        [reply] = self.map([body])
        if isinstance(reply, EndpointError) and "max_completion_tokens" in str(reply):
            self._limit_name = "max_completion_tokens"  # some know only this, some only the other
            [reply] = self.map([body])
        if isinstance(reply, EndpointError):
            raise reply
        return reply

    def _find_model(self) -> None:
        try:
            listed = [str(model["id"]) for model in self._endpoint.request("models")["data"]]
        except (KeyError, TypeError, EndpointError) as error:
            if isinstance(error, EndpointError) and error.status not in (400, 404, 405):
                raise
            listed = []  # not every server has a list
        key, url = f"{self._endpoint.prefix}model", self._endpoint.url
        if self.model is None and len(listed) != 1:
            choices = f"Choose from: {', '.join(listed):.200}" if listed else "Check the url too."
            raise InputError(f"{key} is required, as {url} lists {len(listed)} models. {choices}")
        self.model = self.model or listed[0]
        if listed and not {self.model, f"{self.model}:latest", f"models/{self.model}"} & {*listed}:
            advice = did_you_mean(self.model, listed)
            raise InputError(f"{key}: {url} does not serve '{self.model}'. {advice:.200}")

    def map(self, bodies: Sequence[Mapping[str, Any]]) -> list[Reply | EndpointError]:
        """An error in the list has status 0 for a malformed reply, and HTTP's for a refusal."""
        names = {"max_tokens": self._limit_name}
        sent = [
            {"model": self.model, **{names.get(k, k): v for k, v in body.items()}, **self._extra}
            for body in bodies
        ]
        found = self._endpoint.map(_PATH, sent)
        return [one if isinstance(one, EndpointError) else self._read(one) for one in found]

    def _read(self, reply: Any) -> Reply | EndpointError:
        try:
            choice = reply["choices"][0]
            message = choice["message"]
            text = message.get("content") or ""
            if not isinstance(text, str):
                text = "".join(part["text"] for part in text if part["type"] == "text")
            thinking = message.get("reasoning_content") or message.get("reasoning")
            if thinking and not text.lstrip().startswith(THINK_OPEN):
                text = f"{THINK_OPEN}\n{thinking.strip()}\n{THINK_CLOSE}\n\n{text.lstrip()}"
            elif THINK_CLOSE in text and THINK_OPEN not in text:  # its template opened the tag
                text = f"{THINK_OPEN}\n{text}"
            tokens = int((reply.get("usage") or {}).get("completion_tokens") or 0)
            cut = choice.get("finish_reason") in _CUT_SHORT
            return Reply(text, cut, tokens, message.get("tool_calls") or [])
        except (LookupError, TypeError, AttributeError, ValueError):
            url = f"{self._endpoint.url}/{_PATH}"
            return self._endpoint.error(url, "gave a reply that is no chat completion", str(reply))

    def close(self) -> None:
        self._endpoint.close()
