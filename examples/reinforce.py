"""A method from outside the package: REINFORCE with a running baseline.

etude train method=examples/reinforce.py:Reinforce rewards=math reinforce.momentum=0.8 …
"""

import etude


class Options(etude.Section):
    momentum: float = 0.9


class Reinforce(etude.Method):
    Settings = Options  # the config's [reinforce] table
    uses_rewards = True

    def setup(self):
        self.baseline = 0.0

    def credit(self, groups):
        groups = [[e for e in group if e.reward is not None] for group in groups]
        for group in groups:
            for episode in group:
                episode.extras["advantage"] = episode.reward - self.baseline
        return groups

    def losses(self):
        def total(batch):  # a sum, which etude divides by the step's tokens
            advantages = batch.gather(lambda episode: episode.extras["advantage"])
            return -(advantages * batch.logprobs * self.importance_weights(batch)).sum()

        return [etude.Loss(total)]

    def after_batch(self, groups):
        local = [episode.reward for group in groups for episode in group]
        if rewards := [reward for rank in self.run.gather(local) for reward in rank]:
            mean = sum(rewards) / len(rewards)
            self.baseline += (1 - self.options.momentum) * (mean - self.baseline)
        self.run.metrics.add("baseline", self.baseline)

    def state_dict(self):
        return {"baseline": self.baseline}

    def load_state_dict(self, state):
        self.baseline = state["baseline"]
