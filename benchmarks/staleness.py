"""Trained tokens a second at a staleness of 4, beside 0, over 20 steps.

    python benchmarks/staleness.py builtin
    python benchmarks/staleness.py tools
    python benchmarks/staleness.py servers

`builtin` is SmolLM2-135M on the built-in sampler. `tools` is a tiny model whose episodes each call
a slow tool twice. `servers` is a tiny model on eight simulated vLLM servers, in shortened time.

Lengths and delays are log-normal, and keyed by the task and the sample, so that both sides do the
same work. The two sides run one after the other, in the order 0, 4, 4, 0 with `--rounds 2`.
"""

import argparse
import math
import tempfile
import time
from statistics import NormalDist

import numpy as np

STEPS, PROMPTS, GROUP, STALENESS = 20, 4, 8, 4

# builtin: tokens in a reply.
MEDIAN_LENGTH, LONGEST = 16, 10
# tools: seconds for a call, of which an episode makes two.
MEDIAN_DELAY, SLOWEST, CALLS = 0.25, 20, 2
# servers: as verl's run of a 7B model, with 512 replies a step of up to 28k tokens.
SERVERS, SERVER_PROMPTS, MEDIAN_REPLY, LONGEST_REPLY = 8, 32, 3_500, 28_000


def log_normal(count, median, longest, seed=0):
    """The distribution's quantiles, shuffled, of which the last is `longest` times the median."""
    normal = np.array([NormalDist().inv_cdf((n + 0.5) / count) for n in range(count)])
    values = median * np.exp(normal * math.log(longest) / normal[-1])
    return np.random.default_rng(seed).permutation(values)
