"""The rewards, the tool and the method of the stored runs. Each archive has its own copy."""

import torch

import etude


def varied(completion_ids, **_):
    return [sum(ids) % 101 / 101 for ids in completion_ids]


def commented(completion_ids, **_):
    return [{"score": float(x > 0.8), "feedback": f"at {x:.1f}"} for x in varied(completion_ids)]


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


class Options(etude.Section):
    momentum: float = 0.9


class Baseline(etude.Method):
    """REINFORCE, whose next step depends on a number, a tensor and a parameter of its own."""

    Settings = Options
    uses_rewards = True

    def setup(self):
        self.mean, self.seen = 0.0, torch.zeros(1)
        self.scale = torch.nn.Parameter(torch.ones(1))

    def parameter_groups(self):
        return [{"params": [self.scale]}]

    def losses(self):
        def total(batch):
            advantages = batch.gather(lambda episode: episode.reward - self.mean)
            return -(advantages * batch.logprobs * self.scale * (1 + self.seen)).sum()

        return [etude.Loss(total)]

    def after_batch(self, groups):
        rewards = [episode.reward for group in groups for episode in group]
        self.mean += (1 - self.options.momentum) * (sum(rewards) / len(rewards) - self.mean)
        self.seen += 1
        self.run.metrics.add("scale", self.scale.item())

    def state_dict(self):
        return {"mean": self.mean, "tensors": {0: [self.seen, self.scale.detach()]}}

    def load_state_dict(self, state):
        self.mean, (self.seen, self.scale.data) = state["mean"], state["tensors"][0]
