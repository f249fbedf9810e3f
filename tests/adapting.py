"""Adapters as peft writes them, and what peft makes of them."""

import warnings

import peft
import torch
from transformers import AutoModelForCausalLM

import tiny

IDS = torch.tensor([[1, 7, 8, 2, 50, 9, 261, 3, 100]])


def wrapped(base, config=None, rows=None, seed=1, **lora):
    """With every trained weight moved far from its start."""
    torch.manual_seed(seed)
    module = AutoModelForCausalLM.from_pretrained(base)
    if rows:
        module.resize_token_embeddings(rows, mean_resizing=False)
    lora = {"r": 2, "target_modules": ["q_proj", "up_proj"], "task_type": "CAUSAL_LM"} | lora
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(module, config or peft.LoraConfig(**lora))
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def adapter(folder, base, words=True, embeddings="auto", **options):
    with warnings.catch_warnings(action="ignore"):
        wrapped(base, **options).save_pretrained(folder, save_embedding_layers=embeddings)
    if words:
        (tiny.tokenizer() if words is True else words).save_pretrained(folder)
    return str(folder)


def by_peft(folder, rows=None):
    base = peft.PeftConfig.from_pretrained(str(folder)).base_model_name_or_path
    module = AutoModelForCausalLM.from_pretrained(base)
    if rows:
        module.resize_token_embeddings(rows, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(module, str(folder))


@torch.no_grad()
def logits(model, ids=IDS):
    if not isinstance(model, torch.nn.Module):
        model = AutoModelForCausalLM.from_pretrained(model)
    return model.eval()(input_ids=ids).logits


def assert_same(one, other, ids=IDS):
    torch.testing.assert_close(logits(one, ids), logits(other, ids), atol=2e-4, rtol=0)
