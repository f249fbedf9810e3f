"""Drive a sampler's sessions by hand, with updates while turns are under way."""

import time

import torch

from etude.system.threads import timer

import oracle
import tiny
from vllm_stand_in import plain


def update(policy, size=0.02):
    """Change the trained weights, and return a copy of them as they then are."""
    with torch.no_grad():
        for weight in (p for p in policy.module.parameters() if p.requires_grad):
            weight += size * torch.randn_like(weight)
    policy.version += 1
    return plain(policy)


def advance(session, until=None):
    """Returns the episodes whose turns ended meanwhile. By default, it waits for all."""
    ended, deadline = [], time.monotonic() + 120
    while not until() if until else session.busy:
        assert time.monotonic() < deadline
        ended += session.advance([timer(0.05)])
    return ended


def assert_drawn_by(weights, episode):
    """Each log-prob is that of the version that is recorded for it. `weights` are by version."""
    versions = episode.sampled.versions
    with torch.no_grad():  # a head's padding rows are never drawn
        logits = {v: oracle.logits(weights[v], episode)[:, : tiny.VOCABULARY] for v in {*versions}}
    rows = torch.stack([logits[version][number] for number, version in enumerate(versions)])
    expected = rows.log_softmax(-1)[range(len(rows)), episode.completion_ids]
    torch.testing.assert_close(torch.tensor(episode.sampled.logprobs), expected, atol=1e-3, rtol=0)
