"""The start-up check: a model takes the fastest path that agrees with a plain forward."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from etude.engine import ranks
from etude.engine.attention.interface import UnsupportedModelError
from etude.engine.decode.draw import Sampling
from etude.engine.decode.request import Ending
from etude.engine.decode.sampler import BuiltinSampler
from etude.engine.device import flash
from etude.engine.load.source import Source
from etude.engine.model.forward import ComputePath, Model
from etude.engine.model.picking import pick
from etude.engine.parallel import sharding
from etude.engine.update.gradients import Loss, Objective, accumulate
from etude.episode import Episode, Task
from etude.errors import InputError, first_line
from etude.metrics import Metrics

log = logging.getLogger(__name__)

# Mean log-prob error, and relative gradient error. A wrong mask or position gives far more.
_TOLERANCE = {torch.float32: (2e-3, 2e-2), torch.bfloat16: (0.15, 0.35)}
_DECODE_STEPS = 6
# Natural text, because on random tokens a real model's rounding is far larger than in use.
_TEXT = (
    "A baker made twelve loaves of bread in the morning and sold seven of them before noon. "
    "In the evening she counted the loaves that were left on the shelf, and there were five."
)


def choose_path(model: Model, source: Source, *, trains: bool) -> None:
    """A collective. Ranks on different paths would not match each other's collectives."""
    name, text = source.name, source.tokenizer.encode(_TEXT)
    if model.head.linear is None:
        log.warning("%s has a head that cannot be run in chunks, so it needs more memory.", name)
    reasons = []
    for path in _candidates(model, trains):
        if reason := next(filter(None, ranks.gather(_fault(model, path, text, trains))), None):
            reasons.append(reason)
            continue
        if reasons:
            log.warning("%s runs on a slower path (%s): %s.", name, path, reasons[0])
        return
    wider = " Try precision=fp32." * (model.hardware.precision != "fp32")
    raise InputError(f"etude cannot run {name} correctly: {reasons[-1]}.{wider}")


def _candidates(model: Model, trains: bool) -> Iterator[ComputePath]:
    graph = trains and model.hardware.device.type == "cuda"
    for attention in ("flash", "sdpa"):
        if attention == "sdpa" or all(ranks.gather(flash.available(model.hardware))):
            if graph:
                yield ComputePath(attention, graph=True)
            yield ComputePath(attention)
    if trains:
        yield ComputePath("sdpa", packed=False)
    yield ComputePath("padded")
    if trains:
        yield ComputePath("padded", packed=False, pad_prompts=False)


def _fault(model: Model, path: ComputePath, text: Sequence[int], trains: bool) -> str | None:
    """Why this rank cannot take the path, if it cannot."""
    try:
        model.take(path)
        # Every rank runs the same, so a sharded model stays in step.
        with ranks.alone(), torch.enable_grad(), _failures_deferred(model):
            mismatch = _mismatch(model, text, trains)
    except UnsupportedModelError as error:
        return str(error)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a kernel may fail in any way, and the next path may not
        return f"{path} failed with {first_line(error)}"
    return mismatch and f"with {path}, {mismatch}"


@contextmanager
def _failures_deferred(model: Model) -> Iterator[None]:
    """A sharded layer that fails is skipped, so that this rank still helps to gather the rest."""
    failures: list[Exception] = []
    tails: list[tuple[Any, ...] | None] = []  # what layers return beside their states, if anything

    def guarded(forward: Callable[..., Any], hidden: Tensor, *rest: Any, **keywords: Any) -> Any:
        try:
            output = forward(hidden, *rest, **keywords)
        except Exception as error:
            failures.append(error)
            return hidden if not tails or tails[0] is None else (hidden, *tails[0])
        tails.append(output[1:] if isinstance(output, tuple) else None)
        return output

    layers = sharding.layers_of(model.module) if sharding.is_sharded(model.root) else []
    for layer in layers:
        layer.forward = partial(guarded, layer.forward)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
        if failures:
            raise failures[0]


def _mismatch(model: Model, text: Sequence[int], trains: bool) -> str | None:
    # Two rows on one prompt, and a shorter prompt that shares its start.
    episodes = [Episode(Task("", prompt_ids=tuple(text[:n])), i) for i, n in enumerate((16, 16, 9))]
    if trains:
        _two_turns(model, episodes, told=text[22:25])
    else:
        for episode, start in zip(episodes, (16, 22, 9), strict=True):
            episode.append(text[start : start + _DECODE_STEPS], trainable=True)
    logprob_limit, gradient_limit = _TOLERANCE[model.hardware.dtype]

    with _few_trained(model.module) as watched:
        expected, expected_gradient = _plain(model, episodes, watched)
        results = {"log-probs": torch.cat(model.logprobs(episodes, 1.0))}
        if trains:
            sampled = torch.tensor([e.sampler_logprobs for e in episodes]).flatten()
            results["sampled log-probs"] = sampled.where(sampled != 0, expected)
        for what, found in results.items():
            error = float((found.flatten() - expected).abs().mean())
            if not error <= logprob_limit:
                return f"its {what} are off by {error:.2g}"
        if trains:
            objective = Objective([Loss(lambda batch: batch.logprobs.sum())])
            accumulate(model, objective, [episodes], Metrics())
            difference = _take_gradient(watched) - expected_gradient
            error = float(difference.norm() / expected_gradient.norm().clamp(min=1e-12))
            if not error <= gradient_limit:
                return f"its gradient is off by {error:.0%}"
    return None


def _two_turns(model: Model, episodes: Sequence[Episode], told: Sequence[int]) -> None:
    """In one session, so that the second starts from the first's cache."""
    sampling = Sampling(_DECODE_STEPS // 2)
    with BuiltinSampler(model, Ending(), kv_budget=1 << 20).session(sampling) as session:
        for episode in episodes:
            session.submit(episode)
        while session.busy:
            for episode in session.advance():
                if episode.token_count == sampling.max_new_tokens:
                    episode.append(told, trainable=True)
                    session.submit(episode)


def _plain(
    model: Model, episodes: Sequence[Episode], watched: list[nn.Parameter]
) -> tuple[Tensor, Tensor]:
    """Log-probs, and their mean's gradient, from transformers alone, one sequence at a time."""
    path, results = model.path, []
    model.take(ComputePath("padded"))
    for episode in episodes:
        ids = model.tensor([[*episode.task.prompt_ids, *episode.completion_ids]])
        with model.hardware.autocast(), torch.set_grad_enabled(bool(watched)):
            logits = model.run(partial(model.module, input_ids=ids, use_cache=False)).logits[0]
        start = len(episode.task.prompt_ids)
        logits = logits[start - 1 : -1, : model.head.vocabulary].float()
        logprobs = pick(logits.log_softmax(-1), ids[0, start:])
        if watched:
            (logprobs.mean() / len(episodes)).backward()
        results.append(logprobs.detach().cpu())
    model.take(path)
    return torch.cat(results), _take_gradient(watched)


@contextmanager
def _few_trained(module: Any) -> Iterator[list[nn.Parameter]]:
    """Train only some early weights, whose gradient has passed through every layer."""
    trained = [p for p in module.parameters() if p.requires_grad]
    embeddings = {id(m.weight) for m in module.modules() if isinstance(m, nn.Embedding)}
    # The decoder's, as a model may start with a vision tower that text never reaches.
    early = [p for p in module.get_decoder().parameters() if p.requires_grad]
    watched = [p for p in early if id(p) not in embeddings][:8] or trained
    try:
        for parameter in trained:
            parameter.requires_grad_(any(parameter is other for other in watched))
        yield watched
    finally:
        for parameter in trained:
            parameter.requires_grad_()
            parameter.grad = None


def _take_gradient(parameters: Sequence[nn.Parameter]) -> Tensor:
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    for parameter in parameters:
        parameter.grad = None
    return torch.cat([part.flatten() for part in parts] or [torch.zeros(0)])
