"""Put a hinted prompt before each span of an episode that the teacher is to grade."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch import Tensor

from etude.episode import Episode, Group
from etude.methods.sdpo.hindsight import turns_in_context
from etude.methods.sdpo.hints import Hint, Hints
from etude.methods.sdpo.settings import SDPOSettings
from etude.run_state import RunState


@dataclass(frozen=True)
class HintedSpan:
    """Some of an episode's tokens, and what the teacher reads before them."""

    tokens: range
    prompt: tuple[int, ...]


@dataclass(frozen=True)
class Hinted:
    """The note on an episode that has a teacher."""

    spans: Sequence[HintedSpan]
    mask: Tensor  # for each token, whether it is the policy's and lies in a span
    states: dict[int, Tensor] = field(default_factory=dict)  # of each model of the teacher's mix


def hinted_spans(episode: Episode) -> Sequence[HintedSpan]:
    return hinted.spans if (hinted := episode.credit.get(Hinted)) else ()


def hinted_mask(episode: Episode) -> Tensor:
    return hinted.mask if (hinted := episode.credit.get(Hinted)) else torch.tensor(False)


@dataclass
class TeacherPrompts:
    options: SDPOSettings
    hints: Hints
    run: RunState

    def by_branch(self, group: Group, hints: Sequence[Hint | None]) -> None:
        """Each branch of an episode is read after its own prompt, with the episode's hint."""
        template, longest = self.run.template, max(len(e.completion_ids) for e in group)
        tasks = {b.task.prompt_ids: b.task for episode in group for b in episode.branches}

        @cache
        def prompt(original: tuple[int, ...], hint: Hint) -> tuple[int, ...]:
            task = tasks[original]
            if self.run.settings.env.active and hint.kind != "context":
                hint = hint.as_text(template, task)
            return template.prompt_ids(self.hints.task(task, hint))

        for episode, hint in zip(group, hints, strict=True):
            spans, shortened = [], False
            for branch in () if episode.interaction.outcome.crashed else episode.branches:
                if hint and branch.tokens:
                    hinted_prompt = partial(prompt, branch.task.prompt_ids)
                    shortened |= (shown := self._fitted(hint, hinted_prompt, longest)) != hint
                    if shown:
                        spans.append(HintedSpan(branch.tokens, hinted_prompt(shown)))
                        read = self.hints.task(branch.task, shown).prompt
                        episode.logged.setdefault("teacher_prompt", read)
            self._note(episode, spans, hint.kind if hint else "", shortened=shortened)

    def by_turn(self, episode: Episode) -> None:
        """Hindsight: each turn is read after its own context, with what came of it."""
        wording, feedback = self.options.hindsight_template, self.hints.feedback(episode)
        spans, shortened = [], False
        for place in () if episode.interaction.outcome.crashed else turns_in_context(episode):
            if hint := place.hint(wording, feedback):
                prompt = cache(partial(place.prompt, self.run.template, wording))
                shortened |= (shown := self._fitted(hint, prompt, len(place.turn.tokens))) != hint
                if shown:
                    spans.append(HintedSpan(place.turn.tokens, prompt(shown)))
                    read = place.messages(wording, shown)[-1]
                    episode.logged.setdefault("teacher_prompt", []).append(read)
        self._note(episode, spans, "hindsight", shortened=shortened)

    def _fitted(
        self, hint: Hint, prompt: Callable[[Hint], Sequence[int]], following: int
    ) -> Hint | None:
        context = self.run.template.context
        limits = [context - following if context else None, self.options.max_prompt_tokens]
        return hint.fitted(lambda cut: all(n is None or len(prompt(cut)) <= n for n in limits))

    def _note(self, episode: Episode, spans: list[HintedSpan], kind: str, shortened: bool) -> None:
        if spans:
            mask = torch.zeros(len(episode.completion_ids), dtype=torch.bool)
            for span in spans:
                mask[span.tokens.start : span.tokens.stop] = True
            episode.credit.put(Hinted(spans, mask & torch.tensor(episode.trainable)))
            episode.logged["teacher_hint"] = kind
        self.run.metrics.add("sdpo/active", bool(spans))
        self.run.metrics.add("sdpo/shortened", shortened)
        for each in self.hints.possible:
            self.run.metrics.add(f"sdpo/{each}", bool(spans) and each == kind)
