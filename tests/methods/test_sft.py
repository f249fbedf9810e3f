import pytest
import torch
from earlier import stored_by
from transformers import AutoModelForCausalLM, AutoTokenizer

import etude

import oracle
import tiny

ROWS = [
    {"prompt": "2+3?", "completion": "<think>two, three</think>5"},
    {"prompt": "And 10+10?", "completion": "20"},
]


def test_the_gradient_equals_transformers_loss_on_the_reply_thinking_and_end_token(tmp_path):
    loop, plain, words = (
        tiny.loop("sft", tmp_path, **{"data.train": ROWS}),
        tiny.model(),
        tiny.tokenizer(),
    )
    assert words.pad_token_id == words.eos_token_id
    total = count = 0
    for row in ROWS:
        prompt = words.encode(f"<turn>user\n{row['prompt']}<end>\n<turn>assistant\n")
        reply = words.encode(row["completion"] + "<end>", add_special_tokens=False)
        labels = torch.tensor([[-100] * len(prompt) + reply])
        total += plain(torch.tensor([prompt + reply]), labels=labels).loss * len(reply)
        count += len(reply)
    (total / count).backward()

    tasks = loop.run.stream.take(2)
    found = oracle.method_gradients(loop, loop.method.collect(tasks))
    assert oracle.gradient_error(found, oracle.gradients(plain)) < 1e-4
    loop.run.metrics = type(loop.run.metrics)()
    loop.method.validate(tasks, [])
    assert loop.run.metrics.values()["loss"] == pytest.approx((total / count).item(), rel=1e-5)


def test_a_rows_weight_and_a_turns_multiply_the_loss_of_their_replies(tmp_path):
    ask, plain, words = {"role": "user", "content": "Q"}, tiny.model(), tiny.tokenizer()
    first, second = ({"role": "assistant", "content": text} for text in ("One", "And two"))
    rows = [{"messages": [ask, first | {"weight": 0.5}, ask, second], "weight": 3}]
    rows.append({"messages": [ask, second]})
    total = count = 0
    turns = ([ask], "One", 1.5), ([ask, first, ask], "And two", 3), ([ask], "And two", 1)
    for before, text, weight in turns:
        prompt = words.apply_chat_template(before, add_generation_prompt=True)["input_ids"]
        reply = words.encode(text + "<end>", add_special_tokens=False)
        labels = torch.tensor([[-100] * len(prompt) + reply])
        total += plain(torch.tensor([prompt + reply]), labels=labels).loss * len(reply) * weight
        count += len(reply)
    (total / count).backward()
    loop = tiny.loop("sft", tmp_path, **{"data.train": rows})
    found = oracle.method_gradients(loop, loop.method.collect(loop.run.stream.take(2)))
    assert oracle.gradient_error(found, oracle.gradients(plain)) < 1e-4


def test_a_base_model_learns_a_chat_format_and_plain_generate_then_stops(tmp_path):
    (tmp_path / "chat.jinja").write_text(tiny.CHAT)
    changes = {
        "model": tiny.model(eos_token_id=tiny.EOS),
        "tokenizer": tiny.tokenizer(None, "<eos>"),
        "data": {"train": ROWS, "chat_template": tmp_path / "chat.jinja"},
        "optim.lr": 0.02,
        "steps": 40,
    }
    folder = etude.train(**tiny.settings("sft", tmp_path / "run", **changes)).model
    model, words = (
        AutoModelForCausalLM.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    messages = [{"role": "user", "content": "2+3?"}]
    inputs = words.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(inputs["input_ids"], max_new_tokens=30)[
        0, inputs["input_ids"].shape[1] :
    ]
    assert words.decode(reply) == "<think>two, three</think>5<end>"


CALLING = [
    {"role": "user", "content": "Price?"},
    {"role": "assistant", "content": "", "tool_calls": [{"name": "price", "arguments": {}}]},
    {"role": "tool", "content": "3"},
    {"role": "assistant", "content": "It is 3."},
]
CALL = 'CALL {"name": "price", "arguments": {}}<end>'


def trained(plan):
    tasks = [plan.train.task(n, n) for n in range(len(plan.train))]
    decode = tiny.tokenizer().decode
    return [[decode(turn.reply_ids) for turn in (*task.earlier, task)] for task in tasks]


def test_every_assistant_turn_is_trained_but_those_of_a_prompt(tmp_path):
    silent = [CALLING[0], {"role": "assistant", "content": ""}, *CALLING[::3]]
    rows = [
        {"messages": CALLING},
        {"prompt": [*CALLING, CALLING[0]], "completion": CALLING[1:]},
        {"messages": silent},
    ]
    both = [CALL, "It is 3.<end>"]
    assert trained(tiny.plan("sft", tmp_path, **{"data.train": rows})) == [both, both, both[1:]]


def test_distilling_on_the_datas_replies_takes_every_turn_too(tmp_path):
    overrides = {"opd.on_policy": 0, "sample.group_size": None, "sample.max_new_tokens": None}
    plan = tiny.plan("opd", tmp_path, **overrides, **{"data.train": [{"messages": CALLING}]})
    assert trained(plan) == [[CALL], ["It is 3.<end>"]]


@pytest.mark.parametrize("version", [None, "f694e2d"])  # which had no data.turns
def test_a_run_resumes_by_the_rule_that_it_began_with(version, tmp_path):
    overrides = {"data.train": [{"messages": CALLING}]}
    etude.train(**tiny.settings("sft", tmp_path, steps=1, **overrides, **{"data.turns": "last"}))
    if version:
        stored_by(version, tmp_path)
    plan = tiny.plan("sft", tmp_path, steps=2, **overrides)
    assert (plan.resumption.step, plan.warnings, trained(plan)) == (1, [], [["It is 3.<end>"]])


def test_its_rule_for_turns_is_not_blamed_when_another_method_is_given_its_folder(tmp_path):
    etude.train(**tiny.settings("sft", tmp_path, steps=1))
    with pytest.raises(etude.InputError, match="holds a different run"):
        tiny.plan("reward_model", tmp_path)


class Shop:
    def reset(self, sku):
        pass

    def price(self) -> str:
        """What it costs."""
        return "3"


class ScoredShop(Shop):
    def get_reward(self):
        return 1.0


@pytest.mark.parametrize(
    ("factory", "more"),
    [(Shop, {}), (ScoredShop, {}), (Shop, {"data.eval": [{"messages": CALLING}]})],
)
def test_rows_are_shown_a_factorys_tools_as_its_episodes_are(factory, more, tmp_path):
    overrides = {"env.factory": factory, "data.train": [{"messages": CALLING}], **more}
    played = {"env.factory": factory, "data.train": [{"prompt": "Price?", "sku": "a"}]}
    [first] = tiny.plan("sft", tmp_path / "a", **overrides).train.task(0, 0).earlier
    assert (
        first.prompt_ids == tiny.plan("grpo", tmp_path / "b", **played).train.task(0, 0).prompt_ids
    )
    assert "What it costs." in tiny.tokenizer().decode(first.prompt_ids)
    assert etude.train(**tiny.settings("sft", tmp_path / "a", steps=1, **overrides)).model.is_dir()
