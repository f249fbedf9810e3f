"""From a plan to a run that is ready to step."""

import torch

from etude.data.stream import TaskStream
from etude.engine.decode.sampler import BuiltinSampler
from etude.engine.load.policy import Policy
from etude.engine.load.source import fingerprint
from etude.engine.parallel.state import check_storable
from etude.engine.update.optimizer import Optimizer
from etude.rollouts.player import Player
from etude.run_state import RunState
from etude.runs.display import Display
from etude.trainer.driver import Driver
from etude.trainer.plan import Plan
from etude.trainer.saving import Saver


def assemble(plan: Plan, display: Display) -> Driver:
    """Load the models, and the last checkpoint if there is one."""
    settings, method, template = plan.settings, plan.method, plan.policy.template
    built_in = type(method).__module__.startswith("etude.")  # a user's may sample without saying so
    policy = Policy(
        plan.policy.source,
        plan.hardware,
        plan.token_budget,
        settings.lora,
        settings.seed,
        settings.optim.activation_checkpointing,
        settings.optim.train_vision,
        samples=plan.samples_builtin or not (plan.vllm or built_in),
    )
    policy.route(settings.moe)
    name = settings.method if method.preset else method.name
    display.say(
        f"{name} on {plan.policy.source.name} for {plan.steps:,} steps: "
        f"{f'{plan.mesh.processes} × ' * (plan.mesh.processes > 1)}"
        f"{plan.hardware.device.type}, {plan.hardware.precision}, {policy.path}."
    )
    ending = plan.policy.ending(settings.sample.after_thinking)
    sampler = (
        plan.vllm.start(policy, ending, lambda: run)
        if plan.vllm
        else BuiltinSampler(policy, ending, plan.kv_budget, plan.memory.kept_by_sampler())
    )
    stream = TaskStream(plan.train, settings.seed, settings.data.shuffle)
    player = Player(sampler, template, plan.rollout)
    run: RunState = RunState(settings, plan.steps, policy, player, plan.rewards, stream)
    if plan.teacher:
        run.teacher = plan.teacher
        run.teacher.load(run.load, run.together)
    plan.rewards.load(settings.device, plan.hardware.precision)
    if method.uses_reference:
        run.reference = policy.reference(settings.frozen)
    with torch.random.fork_rng(devices=[]):  # a method's own layers start alike for one seed
        torch.default_generator.manual_seed(settings.seed)
        for each in (*method.included, method):
            each.run = run
            each.setup()
    check_storable(method.state_dict(), f"{type(method).__name__}.state_dict()")

    optimizer = Optimizer(policy, settings.optim, method.parameter_groups(), run.frozen)
    models = [policy, *run.frozen]
    models += [run.reference] if method.uses_reference and run.reference not in models else []
    frozen = fingerprint(b"".join(model.frozen_sample for model in models))
    saver = Saver(method, optimizer, plan.folder, plan.train.digest, frozen)
    loop = Driver(
        method, run, optimizer, saver, plan.validation, plan.folder, display, plan.steering
    )
    loop.setup = plan.resumption.setup
    if branch := plan.resumption.branch:
        saver.branch(branch.checkpoint, same_rows=branch.same_rows(plan.train))
        display.say(f"Going on from step {run.step} of {branch.run.path}.")
    elif checkpoint := plan.resumption.checkpoint:
        saver.restore(checkpoint)
        display.say(f"Resuming from step {run.step}.")
    plan.hardware.keep_freed_memory()
    return loop
