"""Find an episode's replies and thinking in its tokens, by its template's marks."""

from bisect import bisect_left
from dataclasses import replace

from etude.data.chat.replies import THINK_CLOSE, split_thinking
from etude.data.chat.template import Template
from etude.episode import Episode


def past_thinking(template: Template, tokens: int, episode: Episode) -> bool:
    """Whether a closing think tag, which may take a token a byte, ended `tokens` ago."""
    end = max(0, len(episode.completion_ids) - tokens)
    ids, close = episode.completion_ids, template.thinking.close
    if close not in template.tokenizer.decode(ids[max(0, end - len(close)) : end]):
        return False
    turn = episode.segments(episode.branches[-1])[-1]  # an earlier one's tag does not count
    if close not in template.tokenizer.decode((ids := ids[turn.tokens.start : end])[-len(close) :]):
        return False
    # A template's own mark may close other things too.
    return not template.thinking.custom or THINK_CLOSE in template.decode(turn.task, ids)


def replies_of(template: Template, episode: Episode) -> list[Episode]:
    """Each of a played episode's replies as an episode of its own, with its text."""
    parts = (part for branch in episode.branches for part in episode.segments(branch))
    excerpts = (episode.excerpt(part) for part in parts if part.tokens)
    return [replace(e, text=template.decode(e.task, e.completion_ids)) for e in excerpts]


def thinking_length(template: Template, episode: Episode) -> int:
    """The completion's tokens up to the end of its thinking, which may never come."""
    ids, tags = episode.completion_ids, episode.text.count(THINK_CLOSE)
    if split_thinking(episode.text)[1] is None:
        return len(ids)

    def closed(length: int) -> bool:
        return template.decode(episode.task, ids[:length]).count(THINK_CLOSE) >= tags

    return bisect_left(range(len(ids)), True, key=closed) if tags else 0
