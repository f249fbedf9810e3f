"""The start-up check: a model takes the fastest path that agrees with a plain forward."""

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.data.images.processor import has_patches
from etude.engine.attention.interface import UnsupportedModelError
from etude.engine.decode.draw import Sampling
from etude.engine.decode.request import Ending
from etude.engine.decode.sampler import BuiltinSampler
from etude.engine.device import flash, graphs
from etude.engine.load.source import Source
from etude.engine.mesh import SOLO
from etude.engine.model.forward import ComputePath, Model
from etude.engine.model.logprobs import gather_logprobs
from etude.engine.parallel import sharding
from etude.engine.update.gradients import Loss, Objective, accumulate
from etude.episode import Episode, Task
from etude.errors import InputError, first_line
from etude.metrics import Metrics

log = logging.getLogger(__name__)

# Mean log-prob error, and relative gradient error. A wrong mask or position gives far more.
_TOLERANCE = {torch.float32: (2e-3, 2e-2), torch.bfloat16: (0.15, 0.35)}
_DECODE_STEPS = 6
_IMAGE_SIDE, _BEFORE_IMAGE = 256, 10
_Image = tuple[Sequence[int], Mapping[str, Any]]  # its tokens, and the processor's inputs for them
# Natural text, because on random tokens a real model's rounding is far larger than in use.
_TEXT = (
    "A baker made twelve loaves of bread in the morning and sold seven of them before noon. "
    "In the evening she counted the loaves that were left on the shelf, and there were five."
)


@dataclass(frozen=True)
class _Use:
    """What a model will do besides scoring. Nothing else is checked, as it would cost memory."""

    trains: bool
    samples: bool


def choose_path(model: Model, source: Source, *, trains: bool, samples: bool = True) -> None:
    """A collective. Ranks on different paths would not match each other's collectives."""
    name, text = source.name, source.tokenizer.encode(_TEXT)
    if model.head.linear is None:
        log.warning("%s has a head that cannot be run in chunks, so it needs more memory.", name)
    use, reasons, image = _Use(trains, samples), [], None
    if source.images and (example := source.images.example):  # so some row has one
        small = example.settings.model_copy(update={"size": _IMAGE_SIDE})
        image = source.images.alone(replace(example, settings=small))
    for path in _candidates(model, samples):
        if reason := next(
            filter(None, model.hardware.mesh.gather(_fault(model, path, text, use, image))), None
        ):
            reasons.append(reason)
            continue
        if reasons:
            log.warning("%s runs on a slower path (%s): %s.", name, path, reasons[0])
        return
    if image and not _fault(model, path, text, use, None):
        raise InputError(f"etude cannot give images to {name}: {reasons[-1]}. It trains on text.")
    wider = " Try precision=fp32." * (model.hardware.precision != "fp32")
    raise InputError(f"etude cannot run {name} correctly: {reasons[-1]}.{wider}")


def _candidates(model: Model, samples: bool) -> Iterator[ComputePath]:
    paths = _unfused(model, samples)
    if model.hardware.compiles:
        log.warning("Compiling. That takes a minute or two the first time, and is then kept.")
        yield replace(first := next(paths), fused=True)
        yield first
    yield from paths


def _unfused(model: Model, samples: bool) -> Iterator[ComputePath]:
    graph = samples and all(
        model.hardware.mesh.gather(graphs.available(model.module, model.hardware))
    )
    for attention in ("flash", "sdpa"):
        if attention == "sdpa" or all(model.hardware.mesh.gather(flash.available(model.hardware))):
            if graph:
                yield ComputePath(attention, graph=True)
            yield ComputePath(attention)
    if samples:
        yield ComputePath("sdpa", packed=False)
    yield ComputePath("padded")
    if samples:
        yield ComputePath("padded", packed=False, pad_prompts=False)


def _fault(
    model: Model, path: ComputePath, text: Sequence[int], use: _Use, image: _Image | None
) -> str | None:
    """Why this rank cannot take the path, if it cannot."""
    try:
        model.set_path(path)
        # Every rank runs the same, so a sharded model stays in step.
        with _without_peers(model), torch.enable_grad(), _failures_deferred(model):
            mismatch = _mismatch(model, text, use, image)
    except UnsupportedModelError as error:
        return str(error)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a kernel may fail in any way, and the next path may not
        return f"{path} failed with {first_line(error)}"
    return mismatch and f"with {path}, {mismatch}"


@contextmanager
def _without_peers(model: Model) -> Iterator[None]:
    """A rank that has failed would miss the collectives that count tokens and micro-batches."""
    model.peers, peers = SOLO, model.peers
    try:
        yield
    finally:
        model.peers = peers


@contextmanager
def _failures_deferred(model: Model) -> Iterator[None]:
    """A sharded layer that fails is skipped, so that this rank still helps to gather the rest."""
    failures: list[Exception] = []
    tails: list[tuple[Any, ...] | None] = []  # what layers return beside their states, if anything

    def guarded(layer: nn.Module, hidden: Tensor, *rest: Any, **keywords: Any) -> Any:
        try:
            output = forwards[layer](hidden, *rest, **keywords)
        except Exception as error:
            failures.append(error)
            # Its weights still get gradients, which the other ranks wait for.
            hidden = hidden + sum(0 * p.sum() for p in layer.parameters() if p.requires_grad)
            return hidden if not tails or tails[0] is None else (hidden, *tails[0])
        tails.append(output[1:] if isinstance(output, tuple) else None)
        return output

    layers = sharding.layers_of(model.module) if sharding.is_sharded(model.root) else []
    forwards = {layer: layer.forward for layer in layers}
    for layer in layers:
        layer.forward = partial(guarded, layer)
    try:
        yield
    except Exception:  # in backward, say, which leaves FSDP2 part of the way through
        getattr(model.root, "reset_iter_state", lambda: None)()
        raise
    finally:
        for layer, forward in forwards.items():
            layer.forward = forward
        if failures:
            raise failures[0]


def _mismatch(model: Model, text: Sequence[int], use: _Use, image: _Image | None) -> str | None:
    # Two rows on one prompt, and a shorter prompt that shares its start.
    prompt = (*text[:_BEFORE_IMAGE], *(image[0] if image else ()), *text[_BEFORE_IMAGE:16])
    prompts = prompt, prompt, tuple(text[:9])
    episodes = [Episode(Task("", prompt_ids=ids), number) for number, ids in enumerate(prompts)]
    if use.samples:
        # A plain forward would take an image's id in a reply for one more patch.
        patch = {int(token) for token in prompt if has_patches([token])}
        for seed in range(20):
            episodes = [Episode(episode.task, episode.sample) for episode in episodes]
            _two_turns(model, episodes, text[22:25], seed)
            if all(patch.isdisjoint(episode.completion_ids) for episode in episodes):
                break
    else:
        for episode, start in zip(episodes, (16, 22, 9), strict=True):
            episode.append(text[start : start + _DECODE_STEPS], trainable=True)
    logprob_limit, gradient_limit = _TOLERANCE[model.hardware.dtype]

    # Nothing is judged until all has run, since the ranks of a sharded model must keep in step.
    with ExitStack() as stack:
        watched = stack.enter_context(_few_trained(model.module)) if use.trains else []
        expected, expected_gradient = _plain(model, episodes, watched, image)
        results = {"log-probs": torch.cat(model.logprobs(episodes, 1.0))}
        if use.samples:
            sampled = torch.tensor([e.sampled.logprobs for e in episodes]).flatten()
            results["sampled log-probs"] = sampled.where(sampled != 0, expected)
        if use.trains:
            objective = Objective([Loss(lambda batch: batch.logprobs.sum())])
            (small := copy.copy(model)).token_budget = 2 * len(episodes[0].completion_ids) + 2
            accumulate(small, objective, [episodes], Metrics())  # as two trees on one trunk
        difference = _take_gradient(watched) - expected_gradient
    for what, found in results.items():
        error = float((found.flatten() - expected).abs().mean())
        if not error <= logprob_limit:
            return f"its {what} are off by {error:.2g}"
    error = float(difference.norm() / expected_gradient.norm().clamp(min=1e-12))
    return None if error <= gradient_limit else f"its gradient is off by {error:.0%}"


def _two_turns(model: Model, episodes: Sequence[Episode], told: Sequence[int], seed: int) -> None:
    """In one session, so that the second starts from the first's cache."""
    sampling = Sampling(_DECODE_STEPS // 2, seed=seed)
    with BuiltinSampler(model, Ending(), kv_budget=1 << 20).session(sampling) as session:
        for episode in episodes:
            session.submit(episode)
        while session.busy:
            for episode in session.advance():
                if episode.token_count == sampling.max_new_tokens:
                    episode.append(told, trainable=True)
                    session.submit(episode)


def _plain(
    model: Model, episodes: Sequence[Episode], watched: list[nn.Parameter], image: _Image | None
) -> tuple[Tensor, Tensor]:
    """Log-probs, and their mean's gradient, from transformers alone, one sequence at a time."""
    path = model.path
    model.set_path(ComputePath("padded"))
    with model.at_work():
        results = _plain_logprobs(model, episodes, watched, image)
    model.set_path(path)
    return results, _take_gradient(watched)


def _plain_logprobs(
    model: Model, episodes: Sequence[Episode], watched: list[nn.Parameter], image: _Image | None
) -> Tensor:
    results = []
    for episode in episodes:
        ids = model.tensor([[*episode.task.prompt_ids, *episode.completion_ids]])
        inputs = {"input_ids": ids}
        if image and has_patches(episode.task.prompt_ids):
            inputs = _around(image[1], ids)
        with model.hardware.autocast(), torch.set_grad_enabled(bool(watched)):
            logits = model.run(partial(model.module, **inputs, use_cache=False)).logits[0]
        start = len(episode.task.prompt_ids)
        logits = logits[start - 1 : -1, : model.head.vocabulary].float()
        logprobs = gather_logprobs(logits.log_softmax(-1), ids[0, start:])
        if watched:
            (logprobs.mean() / len(episodes)).backward()
        results.append(logprobs.detach().cpu())
    return torch.cat(results)


def _around(alone: Mapping[str, Any], ids: Tensor) -> dict[str, Any]:
    """An image's own inputs, for a line that has text before and after it."""
    inputs = {k: v.to(ids.device) if isinstance(v, Tensor) else v for k, v in alone.items()}
    after = ids.shape[1] - _BEFORE_IMAGE - alone["input_ids"].shape[1]
    for name in (name for name in alone if name.endswith("token_type_ids")):
        inputs[name] = F.pad(inputs[name], (_BEFORE_IMAGE, after))
    return inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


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
    """Of sharded weights, this rank's part."""
    parts: list[Any] = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    parts = [part.to_local() if sharding.is_shard(part) else part for part in parts]
    for parameter in parameters:
        parameter.grad = None
    return torch.cat([part.flatten() for part in parts] or [torch.zeros(0)])
