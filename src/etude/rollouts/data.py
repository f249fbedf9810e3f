"""Episodes whose replies the data gives."""

from collections.abc import Sequence
from dataclasses import replace

from etude.episode import Episode, Group, Task


def from_data(tasks: Sequence[Task]) -> list[Group]:
    """A group for each task, in which each of its turns is trained after exactly its own prompt.

    That is one episode, unless the chat template rewrites earlier turns, as Qwen3's drops their
    thinking. The conversation then forks into another, whose task is the turn that it starts at.
    """
    return [_conversation(task) for task in tasks]


def _conversation(task: Task) -> Group:
    group: Group = []
    so_far: tuple[int, ...] = ()
    for turn in (*task.earlier, task):
        if group and turn.prompt_ids[: len(so_far)] == so_far:
            group[-1].append(turn.prompt_ids[len(so_far) :], trainable=False)
        else:
            group.append(Episode(replace(turn, earlier=(), position=task.position), len(group)))
        group[-1].append(turn.reply_ids, trainable=True)
        so_far = turn.prompt_ids + turn.reply_ids
    return group
