"""SFT on ten-turn conversations: `data.turns=together` beside `all`, on the CPU in fp32.

Both train for one epoch on the same conversations, in as many steps, and take turns on the cores.
Few conversations flatter `all`: turns of one then meet in a micro-batch, and share their history.
"""

import argparse
import json
import random
import sys
import tempfile

from turns import take_turns, use_own_clock

from workloads import LEARNING_RATE, STUDENT, report

TURNS = 10


def conversation(seed):
    rng, messages = random.Random(seed), []
    for _ in range(TURNS):
        a, b = rng.randrange(10, 100), rng.randrange(2, 10)
        reply = f"There are {b} boxes of {a}, so the total is {b} times {a}, which is {a * b}."
        messages += [
            {"role": "user", "content": f"How many pens are in {b} boxes of {a}?"},
            {"role": "assistant", "content": reply},
        ]
    return {"messages": messages}


def train(args):
    import etude
    from etude.methods.sft import SFT

    steps = []

    class Counting(SFT):
        def setup(self):
            def count(_module, inputs):
                steps[-1]["computed"] += inputs[0].numel()

            self.run.policy.module.get_input_embeddings().register_forward_pre_hook(count)

        def before_update(self, groups):
            tokens = sum(episode.token_count for group in groups for episode in group)
            steps.append({"tokens": tokens, "computed": 0})

    use_own_clock()
    rows = [*map(conversation, range(args.conversations))]
    with tempfile.TemporaryDirectory() as out:
        result = etude.train(
            method=Counting,
            model=args.model,
            out=out,
            device="cpu",
            precision="fp32",
            data={"train": rows, "turns": args.only},
            sample={"prompts": TURNS if args.only == "all" else 1},
            optim={"lr": LEARNING_RATE},
        )
    timed = zip(steps, result.metrics, strict=True)
    report([step | {"seconds": row["step_time"]} for step, row in timed])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=6)
    parser.add_argument("--model", default=STUDENT)
    parser.add_argument("--patient", action="store_true", help="pause while the machine is busy")
    parser.add_argument("--only", choices=["together", "all"], help="run one, and print JSON")
    args = parser.parse_args()
    if args.only:
        return train(args)

    turns = {"together": 1, "all": 4}  # in seconds, so that the two end at about the same time
    commands = [[sys.executable, *sys.argv, "--only", name] for name in turns]
    print("| data.turns | tokens trained | tokens computed | seconds | ms/trained token |")
    print("|---" * 5 + "|")
    for name, output in zip(turns, take_turns(commands, turns.values(), args.patient), strict=True):
        line = next(x for x in output.splitlines() if x.startswith('{"steps"'))
        steps = json.loads(line)["steps"]
        trained, computed, seconds = (
            sum(step[key] for step in steps) for key in ("tokens", "computed", "seconds")
        )
        pace = 1000 * seconds / trained
        print(f"| `{name}` | {trained:,} | {computed:,} | {seconds:.1f} | {pace:.1f} |")


if __name__ == "__main__":
    main()
