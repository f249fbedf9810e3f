"""Episodes whose replies the data gives."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from etude.episode import Episode, Group, Task


def from_data(tasks: Sequence[Task]) -> list[Group]:
    """A group for each task, in which each of its turns is trained after exactly its own prompt.

    That is one episode, unless the chat template rewrites earlier turns, as Qwen3's drops their
    thinking. The conversation then forks into another, whose task is the turn that it starts at.
    A pair is two episodes, the chosen one first, and a labelled reply is one. Each of those holds
    its own forks, as it is judged whole.
    """
    return [*map(_group, tasks)]


def _group(task: Task) -> Group:
    if not task.rejected:
        return [*_parts(task)] if task.label is None else [_whole(task)]
    chosen = _whole(task)
    rejected = _whole(replace(task.rejected, position=task.position, held_out=task.held_out))
    chosen.side, rejected.side, rejected.sample = "chosen", "rejected", 1
    return [chosen, rejected]


def _parts(task: Task) -> Iterator[Episode]:
    """Yield one episode, and another at each turn whose prompt does not continue the last."""
    episode, so_far = None, tuple[int, ...]()
    weighted = any(turn.weight != 1 for turn in (*task.earlier, task))
    for turn in (*task.earlier, task):
        if episode and turn.prompt_ids[: len(so_far)] == so_far:
            episode.append(turn.prompt_ids[len(so_far) :], trainable=False)
        else:
            yield from filter(None, [episode])
            first = replace(turn, earlier=(), position=task.position, held_out=task.held_out)
            episode = Episode(first, episode.sample + 1 if episode else 0)
        episode.append(turn.reply_ids, trainable=True)
        if weighted:  # the untrained text between two turns takes the second one's weight
            weights = episode.token_weights
            weights += [turn.weight] * (len(episode.completion_ids) - len(weights))
        so_far = turn.prompt_ids + turn.reply_ids
    yield from filter(None, [episode])


def _whole(task: Task) -> Episode:
    episode, *later = _parts(task)
    for part in later:
        episode.fork(part.task)
        for turn in part.turns:
            ids = part.completion_ids[turn.tokens.start : turn.tokens.stop]
            episode.append(ids, trainable=turn.by_policy)
    return episode


def is_chosen(episode: Episode) -> bool:
    """Whether it is the better reply of a pair, or a reply that is labelled good."""
    return episode.side == "chosen" or bool(episode.task.label)
