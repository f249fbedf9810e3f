"""Find the reply that a request continues, though no client sends it back quite as it came."""

from dataclasses import dataclass

from etude.episode import Message
from etude.rollouts.agent.request import Question
from etude.rollouts.agent.response import Answer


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
    turn: int  # among the policy's
    messages: list[Message]  # what has come of it
    intact: bool  # whether the tools and all before that turn are as the policy read them


class History:
    def __init__(self) -> None:
        self._turns: list[tuple[Question, Answer]] = []

    def add(self, question: Question, answer: Answer) -> None:
        self._turns.append((question, answer))

    @property
    def call_ids(self) -> set[str]:
        return {call_id for _, answer in self._turns for call_id in answer.call_ids}

    @property
    def models(self) -> set[str]:
        return {question.model for question, _ in self._turns if question.model}

    def continued(self, question: Question) -> Continuation | None:
        """The turn that is the request's last assistant message, if any is."""
        messages = question.messages
        ends = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        if not ends:
            return None
        before, reply, after = messages[: ends[-1]], messages[ends[-1]], messages[ends[-1] + 1 :]
        found = []
        for turn, (asked, answer) in enumerate(self._turns):
            if _same(reply, answer.message):
                intact = (
                    asked.tools == question.tools
                    and len(asked.messages) == len(before)
                    and all(map(_same, before, asked.messages))
                )
                # Turns that read alike may differ in their ids. Their calls tell them apart.
                shared = question.call_ids & {*asked.call_ids, *answer.call_ids}
                found.append((intact, len(shared), turn))
        if not found:
            return None
        intact, _, turn = max(found)
        return Continuation(turn, after, intact)
