"""What a recipe learns with stale samples: its held-out reward at the end, by seed.

    python benchmarks/stale_learning.py grpo --seeds 0 1 2 --cases fresh stale
    python benchmarks/stale_learning.py grpo --seeds 3 4 5 --full --cases fresh truncate mask

With `--full`, the sampler starts all the episodes that the bound allows. These recipes' replies are
short, so five steps then train on the samples of one version, which are 0 to 4 steps old.

The lengths compare the episodes that the steps took with all that were sampled to their end.
"""

import argparse
import math
from statistics import mean

from staleness import trainer

from etude.episode import flatten

_STALE = {"sample.staleness": 4}


def _bounds(mode, floor, cap, **more):
    keys = {"importance_mode": mode, "importance_floor": floor, "importance_cap": cap}
    return _STALE | {f"sample.{key}": value for key, value in (keys | more).items()}


CASES = {
    "fresh": {},
    "stale": _STALE,
    "truncate": _bounds("truncate", 0.0, 2.0),
    "clamp": _bounds("truncate", 0.2, 5.0),
    "mask": _bounds("mask", 0.5, 5.0),
    "centred": _bounds("mask", 0.5, 5.0, score_centering=True),
    "unweighted": _bounds("truncate", 1.0, 1.0),
    "change": _bounds("truncate", 0.0, 5.0, max_probability_change=0.1),
}


def learn(recipe, changes, full):
    with trainer(recipe, changes) as loop:
        run, trained, sampled = loop.run, [], []
        credit, play = loop.method.credit, run.runner.rollout.run

        def played(episode, sampling):
            yield from play(episode, sampling)
            sampled.extend([episode.token_count] * (not episode.task.held_out))

        def credited(groups):
            trained.extend(episode.token_count for episode in flatten(groups))
            return credit(groups)

        run.runner.rollout.run, loop.method.credit = played, credited
        run.rollouts.rows = math.inf if full else run.rollouts.rows
        rows = [loop.step() for _ in range(run.steps)]
        staleness = mean(row.get("sampling/staleness", 0) for row in rows)
        return loop.validate()["eval/reward"], staleness, mean(trained), mean(sampled)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["fresh", "stale"])
    parser.add_argument("--full", action="store_true")
    args = parser.parse_args()
    for case in args.cases:
        results = [learn(args.recipe, CASES[case] | {"seed": n}, args.full) for n in args.seeds]
        rewards, staleness, trained, sampled = zip(*results, strict=True)
        print(
            f"{args.recipe}, {case}: {', '.join(f'{reward:.0%}' for reward in rewards)}, "
            f"mean {mean(rewards):.1%}. Staleness {mean(staleness):.1f}. "
            f"Length {mean(trained):.2f} trained, {mean(sampled):.2f} sampled.",
            flush=True,
        )


if __name__ == "__main__":
    main()
