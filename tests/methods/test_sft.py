import pytest
import torch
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
