"""Find the reply that a request continues, though no client sends it back quite as it came."""

from dataclasses import dataclass

from etude.episode import Message
from etude.rollouts.agent.request import ChatRequest
from etude.rollouts.agent.response import ChatResponse

History = list[tuple[ChatRequest, ChatResponse]]  # one for each of the policy's turns


def _same(sent: Message, known: Message) -> bool:
    if not sent["role"] == known["role"] == "assistant":
        return sent == known
    thoughts = {m["reasoning_content"].strip() for m in (sent, known) if "reasoning_content" in m}
    return (
        sent["content"].strip() == known["content"].strip()
        and sent.get("tool_calls") == known.get("tool_calls")
        and len(thoughts) < 2
    )


@dataclass(frozen=True)
class Continuation:
    turn: int  # its number among the policy's turns
    messages: list[Message]  # those that follow that turn
    intact: bool  # whether the tools and all before that turn are as the policy read them


def continued(history: History, request: ChatRequest) -> Continuation | None:
    """Find the turn that the request's last assistant message repeats, if there is one."""
    messages = request.messages
    ends = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    if not ends:
        return None
    before, reply, after = messages[: ends[-1]], messages[ends[-1]], messages[ends[-1] + 1 :]
    found = []
    for turn, (earlier, response) in enumerate(history):
        if _same(reply, response.message):
            intact = (
                earlier.tools == request.tools
                and len(earlier.messages) == len(before)
                and all(map(_same, before, earlier.messages))
            )
            # Turns that read alike may differ in their ids. Their calls tell them apart.
            shared = request.call_ids & {*earlier.call_ids, *response.call_ids}
            found.append((intact, len(shared), turn))
    if not found:
        return None
    intact, _, turn = max(found)
    return Continuation(turn, after, intact)
