"""What the unbiased cast costs a step in bf16, beside rounding to the nearest.

    python benchmarks/cast.py grpo GSM8K/train.jsonl 1 --options '{"precision": "bf16"}'

Run it again with NEAREST=1. It prints the CPU seconds in the steps' casts, then run_etude's report.
"""

import os
import time
from unittest.mock import patch

import run_etude
from precision import emulate_bf16, has_bf16

from etude.engine.device import rounding
from etude.trainer.trainer import Trainer


def main():
    cast, step, seconds = (
        rounding.nearest if os.getenv("NEAREST") else rounding.cast,
        Trainer.step,
        [],
    )

    def timed_cast(*arguments):
        started = time.process_time()
        result = cast(*arguments)
        seconds.append(time.process_time() - started)
        return result

    def timed_step(trainer):
        seconds.clear()
        started, row = time.process_time(), step(trainer)
        print(f"{sum(seconds):.2f} of {time.process_time() - started:.1f} CPU seconds in casts")
        return row

    _emulated = has_bf16() or emulate_bf16()
    with patch.object(rounding, "cast", timed_cast), patch.object(Trainer, "step", timed_step):
        run_etude.main()


if __name__ == "__main__":
    main()
