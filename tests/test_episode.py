"""A task's ids follow its text, and an episode keeps what it is given."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch

import etude
from etude.data.chat.template import Template

import oracle
import tiny

WORDS = tiny.tokenizer()


def rendered(text, system=None, tools=None):
    messages = [{"role": "system", "content": system}] * bool(system)
    messages.append({"role": "user", "content": text})
    return (*WORDS.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"],)


def test_a_replaced_text_is_encoded_again():
    answer = {"role": "assistant", "content": "A"}
    task = Template("tiny", WORDS).encode(etude.Task("Q", reply=answer), with_reply=True)
    assert replace(task, prompt="Hint").prompt_ids == rendered("Hint")
    assert replace(replace(task, system="S"), prompt="R").prompt_ids == rendered("R", "S")
    assert replace(task, tools=[{"name": "f"}]).prompt_ids == rendered("Q", tools=[{"name": "f"}])
    assert WORDS.decode(replace(task, reply=answer | {"content": "B"}).reply_ids) == "B<end>"
    assert replace(copy.deepcopy(task), prompt="Hint").prompt_ids == rendered("Hint")
    assert replace(task, position=3).prompt_ids is task.prompt_ids
    by_hand = replace(task, prompt="Hint", prompt_ids=(7, 8))
    assert by_hand.prompt_ids == (7, 8)
    assert replace(by_hand, prompt="More").prompt_ids == rendered("More")


def test_ids_that_cannot_be_made_again_are_never_kept_for_another_text():
    task = Template("tiny", WORDS).encode(etude.Task("Q"), with_reply=False)
    for stuck in (etude.Task("Q", prompt_ids=(7, 8)), pickle.loads(pickle.dumps(task))):
        with pytest.raises(ValueError, match=r"run\.encode"):
            replace(stuck, prompt="Hint")


class Hinted(etude.GRPO):
    def collect(self, tasks):
        self.made = self.run.sample([etude.Task("Mine"), replace(tasks[0], prompt="Changed")], 1)
        return super().collect(tasks)

    def credit(self, groups):
        self.episodes = [replace(e, task=replace(e.task, prompt="Hint")) for e in groups[0]]
        self.found = self.run.policy.logprobs(self.episodes, 1.0)
        return super().credit(groups)


def test_a_methods_models_read_the_prompt_that_it_gives_them(tmp_path):
    seen = []

    class Watched(Hinted):
        def after_batch(self, groups):
            seen.append(self)

    etude.train(**tiny.settings("grpo", tmp_path, steps=1) | {"method": Watched})
    method = seen[0]
    assert [group[0].task.prompt_ids for group in method.made] == [
        rendered("Mine"),
        rendered("Changed"),
    ]
    for episode, found in zip(method.episodes, method.found, strict=True):
        expected = oracle.logprobs(tiny.model(), episode, prompt_ids=rendered("Hint"))
        torch.testing.assert_close(found, expected.detach(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("copied", [replace, copy.copy])
def test_a_copy_keeps_its_forks_and_shares_nothing_with_the_original(copied):
    episode = etude.Episode(etude.Task("One?"))
    episode.append([4, 5], trainable=True, logprobs=[-1.0, 0.0], version=3)
    episode.fork(etude.Task("Two?"))
    episode.append([6], trainable=False)
    episode.reward = 1.0

    other = copied(episode)
    assert [branch.task.prompt for branch in other.branches] == ["One?", "Two?"]
    other.append([7], trainable=True, logprobs=[-2.0], version=4)
    other.penalize(0.25)
    other.advantages = torch.ones(4)

    assert other.sampled.mask == [True, True, False, True]  # a certain token was sampled too
    assert (other.sampled.versions[-1], other.reward, other.unpenalized) == (4, 0.75, 1.0)
    assert (episode.completion_ids, episode.sampled.logprobs) == ([4, 5, 6], [-1.0, 0.0, 0.0])
    assert (episode.reward, episode.advantages) == (1.0, None)


def test_an_episode_keeps_its_tokens_and_both_parts_of_a_penalised_reward():
    task = etude.Task("2+2?", system="Be brief.")
    assert [(m["role"], m["content"]) for m in task.messages] == [
        ("system", "Be brief."),
        ("user", "2+2?"),
    ]
    episode = etude.Episode(task)
    episode.reward = 1.0
    episode.append([4, 5], trainable=True, logprobs=[-1.0, -2.0])
    episode.append(ids=[6], trainable=False)
    assert (episode.completion_ids, episode.trainable) == ([4, 5, 6], [True, True, False])
    assert episode.sampled.logprobs[:2] == [-1.0, -2.0]
    episode.penalize(kl_penalty=0.25)
    assert (episode.scoring.before_penalty, episode.scoring.kl_penalty) == (1.0, 0.25)
    assert (episode.reward, episode.unpenalized, episode.token_count) == (0.75, 1.0, 2)
