"""Cut a step's episodes into the minibatches of its updates."""

from collections.abc import Iterator

import numpy as np

from etude.config.tables import Settings
from etude.engine.mesh import Mesh
from etude.episode import Group, place


def minibatches(
    groups: list[Group], settings: Settings, step: int, peers: Mesh, *, whole: bool
) -> Iterator[list[Group]]:
    """Groups are shuffled but kept together, so that their prompts are still shared.

    The cut is made over all ranks' groups, so it does not depend on how many ranks there are. With
    `whole`, it never runs through a group.
    """
    count, me = settings.optim.minibatches, peers.rank
    units = [[group] if whole else [[episode] for episode in group] for group in groups]
    local = [(place(g[0]), me, n, len(units[n])) for n, g in enumerate(groups) if g]
    everyone = sorted(peers.concat(local))
    generator = np.random.default_rng([settings.seed, step, count])
    for _ in range(settings.optim.passes):
        order = [everyone[n] for n in generator.permutation(len(everyone))]
        places = [
            units[number][part] if rank == me else None
            for _, rank, number, size in (order if count > 1 else everyone)
            for part in range(size)
        ]
        for n in range(count):
            yield [*filter(None, places[len(places) * n // count : len(places) * (n + 1) // count])]
