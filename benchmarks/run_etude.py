"""Run one workload in etude. `compare.py` starts this in a process of its own."""

import tempfile

from turns import use_own_clock

import etude
from etude.engine.load import selfcheck
from etude.engine.model.forward import ComputePath

from workloads import (
    DEMONSTRATION,
    IMAGE_SIDE,
    LEARNING_RATE,
    PAIR_REPLY,
    SEEING,
    TEACHER,
    arguments,
    report,
    rows,
    varied_reward,
)


def main():
    args = arguments(__doc__)
    use_own_clock()

    work = args.workload
    sampling = {"sample.group_size": work.group_size, "sample.max_new_tokens": work.max_new_tokens}
    rewarded = {**sampling, "rewards": [varied_reward]}
    template = "{question}" + DEMONSTRATION.format("{demonstration}")
    sdpo = {"success_threshold": 0, "demonstration_template": template}
    settings = {
        "sft": {},
        "sdpo": {**rewarded, "sdpo": sdpo},
        "opd": {**sampling, "teacher.model": TEACHER},
    }.get(work.method, rewarded)
    if work.pairs:
        settings = {}
    if work.model == SEEING:
        settings["data.images.size"] = IMAGE_SIDE
    if args.padded:
        selfcheck._candidates = lambda *_: [ComputePath("padded")]
    with tempfile.TemporaryDirectory() as out:
        result = etude.train(
            method=work.method,
            model=work.published(),
            out=out,
            steps=args.steps,
            device="cpu",
            data={"train": rows(work, args.gsm8k, args.steps), "shuffle": False},
            sample={"prompts": work.prompts},
            optim={"lr": LEARNING_RATE},
            **settings | args.options,
        )
    episodes = work.prompts * work.group_size
    report(
        [
            {
                "seconds": row["step_time"],
                "tokens": episodes
                * (2 * PAIR_REPLY if work.pairs else row["completions/mean_length"]),
                "phases": {k[5:]: v for k, v in row.items() if k.startswith("time/")},
            }
            for row in result.metrics
        ],
        compiles=args.options.get("compile", False),
    )


if __name__ == "__main__":
    main()
