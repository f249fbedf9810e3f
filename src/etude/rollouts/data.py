"""Episodes whose replies the data gives."""

from collections.abc import Sequence

from etude.episode import Episode, Group, Task


def from_data(tasks: Sequence[Task]) -> list[Group]:
    episodes = [Episode(task) for task in tasks]
    for episode in episodes:
        episode.append(episode.task.reply_ids, trainable=True)
    return [[episode] for episode in episodes]
