"""An episode that was played, or a reply of several turns from the data, as it is saved."""

import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from etude.data.chat.calls import tool_name
from etude.data.chat.episodes import replies_of, thinking_length
from etude.data.chat.targets import with_think_tags
from etude.data.chat.template import Template
from etude.episode import Episode, Message, Task


def transcript(episode: Episode) -> dict[str, Any]:
    prompts = {branch.tokens.start: branch.task.messages for branch in episode.branches[1:]}
    told = {turn.tokens.start: turn.messages for turn in episode.turns if not turn.by_policy}
    turns, advantages = [], advantages_of(episode)
    for turn in episode.policy_turns:
        message = turn.messages[0] if turn.messages else {"content": ""}
        optional = {
            "fork": [*map(_message, prompts.get(turn.tokens.start, ()))],
            "calls": _calls(message),
            "response": [*map(_message, told.get(turn.tokens.stop) or turn.response)],
            "malformed": bool(turn.malformed),
            "truncated": turn.truncated,
        }
        turns.append(
            {"text": turn.malformed or with_think_tags(message), "tokens": len(turn.tokens)}
            | {key: value for key, value in optional.items() if value}
            | ({"reward": turn.reward} if turn.rewarded else {})
        )
        if advantages is not None:
            turns[-1]["advantage"] = float(advantages[turn.tokens.start : turn.tokens.stop].mean())
    saved: dict[str, Any] = {"turns": turns}
    if tools := episode.task.tools:
        saved["tools"] = [*map(tool_name, tools)]
    outcome = episode.interaction.outcome
    return saved | ({"crash": outcome.feedback} if outcome.crashed else {})


def advantages_of(episode: Episode) -> Tensor | None:
    """For each token, though a method of the user's own may keep one for a whole episode."""
    if episode.advantages is None:
        return None
    advantages = torch.as_tensor(episode.advantages).detach().cpu().double()
    return advantages.broadcast_to(len(episode.completion_ids))


def given_reply(side: Task) -> dict[str, Any]:
    """The texts of a row's reply, which starts at the first turn that is trained."""
    first, turns = (*side.earlier, side)[0], list[dict[str, Any]]()
    for message in [*side.messages[len(first.messages) :], side.reply or {"content": ""}]:
        if not turns or message["role"] == "assistant":
            turns.append({"text": with_think_tags(message), "calls": _calls(message)})
        else:
            turns[-1].setdefault("response", []).append(_message(message))
    plain = len(turns) == 1 and not turns[0]["calls"]
    texts = {"prompt": first.prompt, "completion": turns[-1]["text"]}
    return texts | ({} if plain else {"played": {"turns": turns}})


def _calls(message: Message) -> list[dict[str, str]]:
    """Arguments are text, as a model may write a NaN, which no browser reads as JSON."""
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return [
        {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
        for call in functions
    ]


def _message(message: Message) -> dict[str, Any]:
    optional = {"name": message.get("name"), "calls": _calls(message)}
    saved = {"role": message["role"], "content": with_think_tags(message)}
    return saved | {key: value for key, value in optional.items() if value}


def thinking_by_turn(template: Template, episode: Episode) -> Iterator[dict[str, Any]]:
    """For each of the policy's turns, its opening, and the tokens up to the end of its thinking."""
    for reply in replies_of(template, episode):
        yield {"opening": reply.task.opening, "thinking": thinking_length(template, reply)}
