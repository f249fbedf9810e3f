"""One batch, as etude's episodes and as the inputs of TRL's losses."""

import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence

from etude.episode import flatten

import oracle
import tiny

REWARDS = [[1.0, 0.0, 0.5], [2.0, 2.0, 2.0], [0.0, 3.0, -1.0]]
PLAIN = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


def scored_groups(rewards=REWARDS):
    groups = tiny.groups(prompts=(21, 13, 2))
    for group, values in zip(groups, rewards, strict=True):
        for episode, reward in zip(group, values, strict=True):
            episode.reward = reward
    return groups


@torch.no_grad()
def moved(loop, staleness=0.0, mismatch=0.0):
    """Move the policy away from the reference, the old policy and the sampler.

    Returns a plain copy of it, and some groups.
    """
    start, plain, groups = tiny.model(), tiny.model(attention_dropout=0.0), scored_groups()
    temperature = loop.run.settings.sample.temperature
    for parameter in plain.parameters():
        parameter += 0.01 * torch.randn_like(parameter)
    loop.run.policy.module.load_state_dict(plain.state_dict())
    for episode in flatten(groups):
        now = oracle.logprobs(plain, episode, temperature)
        episode.old_logprobs = episode.credit.old_full_logprobs = (
            now + staleness * torch.randn_like(now)
        )
        sampled = episode.old_logprobs + mismatch * torch.randn_like(now)
        episode.sampled.logprobs = sampled.tolist()
        episode.sampled.mask = [*episode.trainable]
        episode.extras["reference"] = oracle.logprobs(start, episode, temperature)
    return plain, groups


def padded(episodes, read, side="right"):
    return pad_sequence([torch.as_tensor(read(e)) for e in episodes], True, padding_side=side)


def inputs(episodes):
    return {
        "prompt_ids": padded(episodes, lambda e: e.task.prompt_ids, "left"),
        "prompt_mask": padded(episodes, lambda e: [1] * len(e.task.prompt_ids), "left"),
        "completion_ids": padded(episodes, lambda e: e.completion_ids),
        "completion_mask": padded(episodes, lambda e: [1] * e.token_count),
        "old_per_token_logps": padded(episodes, lambda e: e.old_logprobs),
        "sampling_per_token_logps": padded(episodes, lambda e: e.sampled.logprobs),
        "ref_per_token_logps": padded(episodes, lambda e: e.extras["reference"]),
        "num_items_in_batch": torch.tensor(sum(e.token_count for e in episodes)),
    }


def trainer(kind, config, plain, folder, **options):
    """With a `beta` of 0, so that it loads no reference of its own."""
    shape = {"num_generations": 3, "per_device_train_batch_size": 9, "max_completion_length": 16}
    arguments = config(folder, **PLAIN, **shape, beta=0.0, temperature=0.8, **options)
    rows = Dataset.from_list(tiny.ROWS)
    return kind(plain, tiny.varied, arguments, rows, processing_class=tiny.tokenizer())
