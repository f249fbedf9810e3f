"""The package's names and a reward function's keywords, as the released manual shows them."""

import json
from pathlib import Path

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import etude

pytestmark = pytest.mark.usefixtures("workplace")

QUICK = {
    "method": "grpo",
    "model": "base",
    "out": "run",
    "steps": 1,
    "sample": {"prompts": 2, "group_size": 2, "max_new_tokens": 3},
}
CHAT = [{"role": "user", "content": "2+2?"}]


def rows(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def test_every_name_is_there():
    names = "Batch Episode InputError Loss Method Result Section Task TrainingError train".split()  # noqa: SIM905
    names += "check evaluate export Samples sample DPO GRPO KTO OPD PPO SDPO SFT".split()  # noqa: SIM905
    names += ["CISPO", "DAPO", "DrGRPO", "GSPO", "RLOO", "RewardModel"]
    assert {*names} <= {*etude.__all__}
    assert [getattr(etude, name).__name__ for name in names] == names
    assert issubclass(etude.InputError, ValueError)
    assert issubclass(etude.TrainingError, RuntimeError)


def test_train_takes_a_config_and_objects():
    Path("config.yaml").write_text("method: sft\nsteps: 9\noptim: {lr: 0.125}\n")
    model = AutoModelForCausalLM.from_pretrained("base")
    result = etude.train(
        Path("config.yaml"),
        model=model,
        tokenizer=AutoTokenizer.from_pretrained("base"),
        out=Path("run"),
        steps=1,
        data={"train": Dataset.from_list(rows("rows.jsonl"))},
        **{"sample.prompts": 7},
    )
    assert isinstance(result, etude.Result)
    assert (result.out.resolve(), result.model) == (Path("run").resolve(), result.out / "model")
    assert result.metrics == rows("run/metrics.jsonl")
    assert [(row["learning_rate"], row["epoch"]) for row in result.metrics] == [(0.125, 1)]
    trained, initial = map(AutoModelForCausalLM.from_pretrained, (result.model, "base"))
    assert model.lm_head.weight.equal(initial.lm_head.weight)
    assert not trained.lm_head.weight.equal(initial.lm_head.weight)


def test_train_raises_the_released_errors():
    def broken(**_):
        raise KeyError

    with pytest.raises(etude.InputError, match=r"absent\.jsonl"):
        etude.train(**QUICK, data={"train": "absent.jsonl"}, rewards=[broken])
    with pytest.raises(etude.TrainingError, match="broken"):
        etude.train(**QUICK, data={"train": "rows.jsonl"}, rewards=[broken])


@pytest.mark.parametrize("prompt", ["2+2?", CHAT], ids=["text", "messages"])
def test_reward_functions_get_every_released_keyword(prompt):
    seen = {}

    def as_for_trl(
        prompts, completions, completion_ids, trainer_state, log_metric, log_extra, level, bonus
    ):
        state = trainer_state.global_step, trainer_state.max_steps, trainer_state.epoch
        seen["trl"] = prompts, completions, completion_ids, state, level
        log_metric("mine", 5)
        log_extra("note", ["a", "b", "c", "d"])
        return [bonus + n for n in range(4)]

    def as_for_verl(data_source, solution_str, ground_truth, extra_info, bonus=0):
        seen.setdefault("verl", []).append((data_source, solution_str, ground_truth, extra_info))
        return {"score": bonus, "feedback": "Try again.", "parts": 3}

    async def waiting(completions, **keywords):
        seen["keywords"] = {*keywords}
        return [None] * len(completions)

    row = {"prompt": prompt, "level": 7, "data_source": "sums", "extra_info": {"index": 1}}
    row["reward_model"] = {"ground_truth": "4"}
    rewards = [
        {"function": as_for_trl, "name": "trl", "weight": 0.5, "bonus": 10, "thread": True},
        {"function": as_for_verl, "bonus": 2, "sources": ["sums"], "time_limit": 100},
        waiting,
    ]
    [metrics] = etude.train(**QUICK, data={"train": [row] * 4}, rewards=rewards).metrics

    samples = rows("run/samples/train-000001.jsonl")
    texts = [sample["completion"] for sample in samples]
    prompts, completions, ids, state, level = seen["trl"]
    assert (prompts, state, level) == ([prompt] * 4, (0, 1, 0.5), [7] * 4)
    messages = [[{"role": "assistant", "content": text}] for text in texts]
    assert completions == (messages if prompt == CHAT else texts)
    assert [*map(len, ids)] == [sample["tokens"] for sample in samples]
    assert seen["verl"] == [("sums", text, "4", {"index": 1}) for text in texts]
    batched = {"prompts", "completion_ids", "trainer_state", "log_metric", "log_extra"}
    assert seen["keywords"] >= batched | row.keys() - {"prompt"}

    assert [sample["reward"] for sample in samples] == [7, 7.5, 8, 8.5]
    assert [sample["note"] for sample in samples] == ["a", "b", "c", "d"]
    assert samples[0]["feedback"] == {"as_for_verl": "Try again."}
    wanted = {"mine": 5, "rewards/trl/mean": 11.5, "rewards/as_for_verl/parts": 3}
    wanted |= {"rewards/waiting/not_applicable": 4, "sources/sums/reward": 7.75}
    assert {key: metrics[key] for key in wanted} == wanted
