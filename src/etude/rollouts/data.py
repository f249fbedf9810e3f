"""Episodes whose replies the data gives."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from etude.episode import Episode, Group, Task


def from_data(tasks: Sequence[Task]) -> list[Group]:
    """A group for each task, in which each of its turns is trained after exactly its own prompt.

    That is one episode, unless the chat template rewrites earlier turns, as Qwen3's drops their
    thinking. The conversation then forks into another, whose task is the turn that it starts at.
    A pair is two episodes, the chosen one first, and each holds its own forks.
    """
    return [_pair(task, task.rejected) if task.rejected else [*_parts(task)] for task in tasks]


def _parts(task: Task) -> Iterator[Episode]:
    episode, so_far = None, tuple[int, ...]()
    for turn in (*task.earlier, task):
        if episode and turn.prompt_ids[: len(so_far)] == so_far:
            episode.append(turn.prompt_ids[len(so_far) :], trainable=False)
        else:
            yield from filter(None, [episode])
            own = replace(turn, earlier=(), position=task.position, held_out=task.held_out)
            episode = Episode(own, episode.sample + 1 if episode else 0)
        episode.append(turn.reply_ids, trainable=True)
        so_far = turn.prompt_ids + turn.reply_ids
    yield from filter(None, [episode])


def _pair(task: Task, rejected: Task) -> Group:
    group: Group = []
    for side in (task, replace(rejected, position=task.position, held_out=task.held_out)):
        episode, *later = _parts(side)
        for part in later:
            episode.fork(part.task)
            for turn in part.turns:
                ids = part.completion_ids[turn.tokens.start : turn.tokens.stop]
                episode.append(ids, trainable=turn.by_policy)
        episode.sample, episode.logged["pair"] = len(group), "rejected" if group else "chosen"
        group.append(episode)
    return group


def is_chosen(episode: Episode) -> bool:
    """Whether it is the better of a pair or, in none, is labelled good."""
    return episode.logged.get("pair") == "chosen" or bool(episode.task.label)
