"""RLSD (arXiv 2604.03128): GRPO that weighs each token by what knowing the answer changes."""

from dataclasses import replace

from pydantic import Field

import etude


class RLSD(etude.GRPO):
    class ExtraSettings(etude.Section):  # the config's [rlsd] table
        mix: float = Field(0.5, ge=0, le=1)  # λ
        clip: float = Field(0.2, ge=0)  # ε
        hint: str = "The answer is {answer}."

    def check_task(self, task):
        super().check_task(task)
        if task.answer is None:
            raise etude.InputError("RLSD needs an answer in every row.")

    def hinted(self, task):
        *earlier, last = task.messages
        hint = self.extra_options.hint.replace("{answer}", str(task.answer))
        return replace(task, prompt=[*earlier, last | {"content": f"{last['content']}\n{hint}"}])

    def credit(self, groups):
        groups = super().credit(groups)
        episodes = [episode for group in groups for episode in group]
        self.run.keep_old_logprobs(episodes)
        prompts = [self.hinted(b.task).prompt_ids for episode in episodes for b in episode.branches]
        told = self.run.policy.logprobs(episodes, self.settings.sample.temperature, prompts)
        mix, clip = self.extra_options.mix, self.extra_options.clip
        for episode, logprobs in zip(episodes, told, strict=True):
            delta = logprobs - episode.old_full_logprobs
            weights = (episode.advantages.sign() * delta).exp().clamp(1 - clip, 1 + clip)
            episode.advantages = episode.advantages * (1 - mix + mix * weights)
        return groups
