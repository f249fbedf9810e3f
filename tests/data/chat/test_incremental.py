"""A text that grows is tokenized once, and into the same ids."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from etude.data.chat.special import SpecialText

import tiny


def words(others=(), **flags):
    """Like SentencePiece, it puts a space before the start of a text only."""
    vocabulary = {token: n for n, token in enumerate([*"▁ab<>e", "▁a", "ab"])}
    core = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.add_special_tokens([AddedToken("<e>", **{"normalized": False, **flags})])
    core.add_tokens([AddedToken(text, normalized=False) for text in others])
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template="<e>")


@pytest.mark.parametrize(
    "tokenizer",
    [
        words(),
        *(words(**{flag: True}) for flag in ("lstrip", "rstrip", "single_word", "normalized")),
        *(words([other]) for other in ("a<", "a<e>", "<e>a")),
    ],
)
@given(st.lists(st.sampled_from(["a", "b", " ", "<e>"]), max_size=12))
def test_the_ids_are_the_tokenizers_own(tokenizer, parts):
    encoder = SpecialText(tokenizer, ())
    for text in ("".join(parts[:count]) for count in range(len(parts) + 1)):
        assert encoder.encode(text, bos=False) == tokenizer.encode(text, add_special_tokens=False)


def test_a_conversations_history_is_not_tokenized_again_at_each_turn(tmp_path, monkeypatch):
    messages = [
        {"role": r, "content": f"{n} " * 20} for n in range(10) for r in ("user", "assistant")
    ]
    plan = tiny.plan(
        "sft", tmp_path, **{"data.train": [{"messages": messages}], "data.turns": "together"}
    )
    tokenizer, read = plan.policy.template.tokenizer, []
    whole, encode = tokenizer.apply_chat_template(messages, tokenize=False), tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **k: read.append(text) or encode(text, **k)
    )
    task = plan.train.task(0, 0)
    assert len(whole) / 2 < sum(map(len, read)) < 1.5 * len(whole)
    assert [*task.prompt_ids, *task.reply_ids] == encode(whole, add_special_tokens=False)[:-1]
