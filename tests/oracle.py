"""Plain transformers and plain autograd, to compare the engine with."""

import torch

from etude.engine.update.gradients import Objective


def logits(module, episode, prompt_ids=None):
    """[completion tokens, head width], from one unpadded forward for each branch."""
    parts = [
        after(module, prompt_ids or branch.task.prompt_ids, branch.of(episode.completion_ids))
        for branch in episode.branches
    ]
    return torch.cat(parts)


def after(module, prompt, completion):
    ids = torch.tensor([[*prompt, *completion]], device=module.device)
    return module(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1].float()


def logprobs(module, episode, temperature=1.0, prompt_ids=None):
    distribution = (logits(module, episode, prompt_ids) / temperature).log_softmax(-1)
    return distribution[range(len(distribution)), episode.completion_ids]


def gradients(module):
    """Take the gradients off a module."""
    found = {}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            found[name] = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = None
    return found


def gradient_error(found, expected):
    """The largest relative error of any tensor that has a gradient to speak of."""
    assert found.keys() == expected.keys()
    total = torch.stack([g.norm() for g in expected.values()]).norm()
    assert total > 0
    return max(
        float((found[name].to(g.device) - g).norm() / (g.norm() + 1e-3 * total))
        for name, g in expected.items()
    )


def method_gradients(loop, groups):
    """The gradient that a method's update would apply, before clipping."""
    method, run = loop.method, loop.run
    temperature = run.settings.sample.temperature
    method.before_update(groups)
    objective = Objective(method.losses(), temperature, method.unit, method.has_signal)
    loop.optimizer.compute_gradients(objective, groups, run.metrics)
    return gradients(run.policy.module)
