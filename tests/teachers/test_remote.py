import math
import os

import pytest
import torch
from teaching import Scorer

import etude
from etude.episode import flatten
from etude.errors import EndpointError

import oracle
import tiny
from serving import serve

CHAT = "<turn>system\nBe exact.<end>" + tiny.CHAT


def remote(url, **changes):
    table = {"model": "big", "url": url, "tokenizer": tiny.tokenizer(CHAT), "retries": 0}
    return {f"teacher.{key}": value for key, value in table.items()} | changes


def local(**changes):
    return {"teacher.tokenizer": tiny.tokenizer(CHAT), "opd.divergence": "sampled"} | changes


def in_completions(change):
    """Spoils the list of prompt log-probs."""

    def spoil(path, reply):
        if path == "/v1/completions":
            [choice] = reply["choices"]
            choice["prompt_logprobs"] = change(choice["prompt_logprobs"])
        return reply

    return spoil


def last_logprob(value):
    return in_completions(
        lambda all_: [*all_[:-1], {i: e | {"logprob": value} for i, e in all_[-1].items()}]
    )


def trained(loop):
    groups = loop.method.collect(loop.run.stream.take(2))
    groups[0][0].append([loop.run.template.end_id], trainable=True)
    return oracle.method_gradients(loop, loop.method.credit(groups)), flatten(groups)


BASE = {"model": tiny.model(eos_token_id=tiny.EOS), "tokenizer": tiny.tokenizer(None, "<eos>")}


@pytest.mark.parametrize(
    ("changes", "more"),
    [
        ({}, {}),
        ({"opd.discount": 0.5, "sample.opening": "So"}, {"teacher.align": "bytes"}),
        (BASE | {"sample.temperature": 0.7, "teacher.temperature": 1}, {}),
    ],
)
def test_a_remote_teacher_gives_the_local_ones_advantages(changes, more, tmp_path):
    expected, episodes = trained(tiny.loop("opd", tmp_path / "local", **local(**changes)))
    with serve(Scorer()) as url:
        found, others = trained(tiny.loop("opd", tmp_path / "far", **remote(url, **changes | more)))
    for episode, other in zip(episodes, others, strict=True):
        torch.testing.assert_close(other.advantages, episode.advantages, atol=1e-4, rtol=0)
    assert oracle.gradient_error(found, expected) < 1e-4


@pytest.mark.parametrize(
    ("drawn", "name"),
    [
        ({}, "teacher_kl"),
        ({"eval.top_p": 0.9}, "teacher_logprob_gap"),
        ({"eval.temperature": 0}, "teacher_logprob_gap"),
    ],
)
def test_validation_calls_its_estimate_a_kl_only_where_it_is_one(drawn, name, tmp_path):
    with serve(scorer := Scorer()) as url:
        loop = tiny.loop("opd", tmp_path, **remote(url, **drawn, **{"data.holdout": 2}))
        groups = loop.run.sample(loop.run.stream.take(2))
        loop.method.validate([], groups)
    student, gaps = tiny.model(), []
    for episode in flatten(groups):
        prompt = tiny.tokenizer(CHAT).apply_chat_template(
            episode.task.messages, add_generation_prompt=True
        )
        theirs = oracle.logprobs(scorer.model, episode, prompt_ids=prompt["input_ids"])
        gaps.append(oracle.logprobs(student, episode) - theirs)
    found = {key: value for key, value in loop.run.metrics.values().items() if "teacher" in key}
    assert found == {name: pytest.approx(torch.cat(gaps).mean().item(), rel=1e-4)}


def test_a_run_whose_server_dies_is_saved_and_resumes_at_another_url(tmp_path, monkeypatch):
    monkeypatch.setenv("ETUDE_API_KEY", "sk-secret")
    out, dying = tmp_path / "run", Scorer()
    dying.spoil = lambda _, reply: (503, b"") if any(out.glob("samples/train-*")) else reply
    with serve(dying) as url, pytest.raises(EndpointError, match="Step 1 is saved"):
        etude.train(**tiny.settings("opd", out, **remote(url)))
    assert dying.key == "Bearer sk-secret"
    with serve(Scorer()) as url:
        resumed = etude.train(**tiny.settings("opd", out, **remote(url, **{"teacher.timeout": 9})))
    whole = etude.train(**tiny.settings("opd", tmp_path / "whole", **local()))
    for name in ("loss", "grad_norm", "teacher_kl"):
        expected = [row[name] for row in whole.metrics]
        assert [row[name] for row in resumed.metrics] == pytest.approx(expected, rel=1e-3)
    assert 'divergence = "sampled"' in (out / "config.toml").read_text()
    assert not any(b"sk-secret" in file.read_bytes() for file in out.rglob("*") if file.is_file())


def without_tokenize(path, reply):
    return (404, {}) if path == "/tokenize" else reply


def nameless(path, reply):
    unnamed = in_completions(lambda all_: [e and {i: {"logprob": -1.0} for i in e} for e in all_])
    return unnamed(path, without_tokenize(path, reply))


only_its_own = in_completions(lambda all_: [e and dict([*e.items()][:1]) for e in all_])
FAULTS = [
    (in_completions(lambda _: None), "no prompt_logprobs"),
    (in_completions(lambda all_: all_[1:]), "no prompt_logprobs"),
    (in_completions(lambda all_: [*all_[1:], None]), "no prompt_logprobs"),
    (last_logprob(None), "no prompt_logprobs"),
    (last_logprob(math.nan), "gave nan as a log-prob"),
    (last_logprob(7.5), "gave 7.5 as a log-prob"),
    (lambda *_: (400, {"error": "no"}), "refused a request"),
    (lambda *_: (401, {"error": "no"}), "ETUDE_API_KEY"),
]


def test_a_reply_that_does_not_fit_is_refused_at_the_start_and_later(tmp_path):
    with serve(scorer := Scorer()) as url:
        run = tiny.loop("opd", tmp_path, **remote(url)).run
        episodes = flatten(run.sample(run.stream.take(1), 1))
        for scorer.spoil, message in FAULTS:
            with pytest.raises(etude.InputError, match=message):
                tiny.plan("opd", tmp_path, **remote(url))
            with pytest.raises(EndpointError, match=message):
                run.teacher.logprobs(episodes)
        scorer.spoil = last_logprob(-9999.0)
        assert run.teacher.logprobs(episodes)[0][-1] == -50
        with pytest.raises(etude.InputError, match="teacher is remote, so it has only logprobs"):
            run.teacher.hidden_states(episodes)


@pytest.mark.parametrize(
    ("server", "changes", "message"),
    [
        ({}, {"teacher.model": "bigg"}, "Check the url, the model.*no such model"),
        ({}, {"teacher.model": tiny.model()}, "the name that the server gives it"),
        ({}, {"teacher.top_k": 21}, "--max-logprobs 21, or lower teacher.top_k.*allowed: 20"),
        ({"max_logprobs": 5}, {"opd.divergence": "jsd"}, "--max-logprobs 20"),
        ({"spoil": only_its_own}, {"opd.top_k": 5}, "does not give its top 5 tokens"),
        ({}, {"teacher.top_k": 5, "opd.divergence": "sampled"}, "teacher.top_k would have no"),
        ({}, {"teacher.top_k": 5, "teacher.align": "bytes"}, "teacher.top_k would have no"),
        ({}, {"teacher.top_k": 5, "opd.top_k": 3}, "opd.top_k would have no effect"),
        ({}, {"opd.on_policy": 0.5, "teacher.align": "bytes"}, "needs the teacher's distribution"),
        ({}, {"sample.temperature": 0.7}, "only at temperature 1"),
        ({}, {"teacher.temperature": 2}, "only at temperature 1"),
        ({"words": tiny.tokenizer(reverse=True)}, {}, "another tokenizer.*test sentence"),
        ({"words": tiny.tokenizer(reverse=True), "spoil": without_tokenize}, {}, r"id \d+ is"),
        ({"spoil": nameless}, {}, "its tokenizer cannot be checked"),
        ({"spoil": lambda *_: ["big"]}, {}, "no prompt_logprobs"),
    ],
)
def test_a_server_that_does_not_suit_is_refused(server, changes, message, tmp_path):
    vars(scorer := Scorer()).update(server)
    with serve(scorer) as url, pytest.raises(etude.InputError, match=message):
        tiny.plan("opd", tmp_path, **remote(url, **changes))


def test_a_server_with_another_tokenizer_is_sent_no_id_that_it_may_lack(tmp_path):
    scorer, sent = Scorer(tiny.tokenizer(reverse=True)), []

    def noting(path, body, headers):
        sent.extend(body["prompt"] if path == "/v1/completions" else ())
        return scorer(path, body, headers)

    with serve(noting) as url, pytest.raises(etude.InputError, match="another tokenizer"):
        tiny.plan("opd", tmp_path, **remote(url))
    assert sent == [0, 1]


def test_llama_cpp_is_told_that_it_has_no_prompt_logprobs(tmp_path):
    def llama_cpp(path, body, _):
        if path == "/v1/models":
            return {"data": [{"id": "big", "owned_by": "llamacpp"}]}
        if path == "/tokenize":
            return {"tokens": [*body.get("content", "").encode()]}
        return {"choices": [{"text": "a", "index": 0, "logprobs": None}]}

    with serve(llama_cpp) as url, pytest.raises(etude.InputError, match="has no prompt_logprobs"):
        tiny.plan("opd", tmp_path, **remote(url))


def test_a_dead_server_is_bad_input(tmp_path):
    with serve(Scorer()) as url:
        pass
    with pytest.raises(etude.InputError, match="gave no usable reply"):
        tiny.plan("opd", tmp_path, **remote(url))


def test_the_servers_context_must_hold_the_token_that_it_generates_too(tmp_path):
    messages = [{"role": "user", "content": "11+12?"}]
    prompt = tiny.tokenizer(CHAT).apply_chat_template(messages, add_generation_prompt=True)
    with serve(scorer := Scorer(context=len(prompt["input_ids"]) + 13)) as url:
        changes = remote(url, **{"data.train": [{"messages": messages}]})
        assert tiny.loop("opd", tmp_path, **changes).step()["completions/clipped_ratio"] > 0
        scorer.context -= 1
        with pytest.raises(etude.InputError, match="12 new tokens do not fit"):
            tiny.plan("opd", tmp_path, **changes)


@pytest.mark.skipif(
    not os.environ.get("ETUDE_TEST_VLLM_URL"),
    reason="set ETUDE_TEST_VLLM_URL to a vLLM server of SmolLM2-135M-Instruct in float32",
)
@pytest.mark.parametrize("other", [False, True], ids=["one tokenizer", "another"])
def test_vllm_itself_gives_the_local_teachers_logprobs(other, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    both = {"teacher.model": name, "teacher.tokenizer": None, "opd.divergence": "sampled"}
    both |= {} if other else {"model": name, "tokenizer": None}
    there = {"teacher.url": os.environ["ETUDE_TEST_VLLM_URL"]}
    loop = tiny.loop("opd", tmp_path / "far", **both, **there)
    episodes = flatten(loop.run.sample(loop.run.stream.take(2)))
    ids = loop.run.template.tokenizer.encode("Café 练习曲 🎹", add_special_tokens=False)
    episodes.append(etude.Episode(episodes[0].task))
    episodes[-1].append([*ids, loop.run.template.end_id], trainable=True)
    expected = tiny.loop("opd", tmp_path / "local", **both).run.teacher.logprobs(episodes)
    found = loop.run.teacher.logprobs(episodes)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert loop.step()["grad_norm"] > 0


@pytest.mark.parametrize("listing", [(401, ""), (403, ""), {"data": [{"id": "other"}]}])
def test_a_server_that_does_not_list_its_model_still_teaches(listing, tmp_path):
    with serve(scorer := Scorer()) as url:
        expected = tiny.loop("opd", tmp_path / "listed", **remote(url)).step()["teacher_kl"]
        scorer.spoil = lambda path, reply: listing if path == "/v1/models" else reply
        assert tiny.loop("opd", tmp_path / "not", **remote(url)).step()["teacher_kl"] == expected
