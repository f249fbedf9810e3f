"""Warn of what an agent asks for and does not get, since it may swallow its errors."""

import logging
from collections.abc import Collection

from etude.engine.decode.params import SamplingParams
from etude.rollouts.agent.request import ChatRequest, RequestError

log = logging.getLogger(__name__)

# Values that ask for what happens anyway.
_USUAL = {"frequency_penalty": 0, "presence_penalty": 0, "parallel_tool_calls": True}


class AgentWarnings:
    def __init__(self) -> None:
        self._said: set[str] = set()

    def once(self, topic: str, warning: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.warning("%s", warning)

    def refused(self, refusal: RequestError) -> None:
        topic = f"refusal {refusal.code} {(refusal.param or '').partition('.')[0]}"
        self.once(topic, f"A request of the agent's was refused. {refusal}")

    def overridden(self, request: ChatRequest, sampling: SamplingParams) -> None:
        usual = _USUAL | {key: getattr(sampling, key) for key in ("temperature", "top_p", "top_k")}
        for key, value in request.overridden.items():
            if value != usual.get(key):
                self.once(
                    f"field {key}",
                    f"The agent's {key}={value!r:.40} has no effect. The run's settings decide "
                    "how the policy is prompted and sampled.",
                )
        if (request.limit or 0) > sampling.max_new_tokens:
            self.once(
                "length",
                f"The agent asks for up to {request.limit:,} tokens, and a turn ends at "
                f"{sampling.max_new_tokens:,} (sample.max_new_tokens).",
            )

    def models(self, names: Collection[str]) -> None:
        """Warn if one episode has asked for several models."""
        if len(names) > 1:
            self.once(
                "models",
                f"The agent asks for the models {', '.join(sorted(names)):.80}. The policy answers "
                "for all of them, and is trained on it. Give any other model a client of its own.",
            )
