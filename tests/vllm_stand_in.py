"""A stand-in for vLLM, as a module and as a server, that samples from a transformers model with
whatever weights it was last given. It has vLLM's traps, and on request its faults."""

import copy
import importlib.machinery
import os
import sys
import threading
import weakref
from contextlib import contextmanager
from dataclasses import make_dataclass
from itertools import cycle
from pathlib import Path
from types import ModuleType, SimpleNamespace

import peft
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import serving


def plain(policy):
    """A copy of the policy as it is now, for a plain transformers forward."""
    module = copy.deepcopy(policy.module)
    module.config._attn_implementation = "eager"
    return module


class Engine:
    """`fault(number of the load)` may name what goes wrong with it."""

    def __init__(self, module, fault=lambda load: None):
        self.module, self.fault = copy.deepcopy(module), fault
        self.initial = copy.deepcopy(module.state_dict())
        self.adapters, self.loads, self.generated = {}, [], []
        self.cached = {}  # prompt → the model as it was when that was first seen
        self.lock = threading.RLock()

    def rpc(self, method, weights_iterator=None, weights_path=None):
        fault = self.fault(len(self.loads))
        weights = dict(weights_iterator or {})
        for file in Path(weights_path).glob("*.safetensors") if weights_path else []:
            weights |= load_file(file)
        self.module = copy.deepcopy(self.module)  # the cache keeps the old one
        held = dict(self.module.named_parameters())
        if method == "reset_weights":
            weights = {name: torch.zeros_like(weight) for name, weight in held.items()}
        else:
            assert method == "reload_weights"
            self.loads.append(sorted(weights))
            if fault == "initial" or not weights:
                weights = self.initial
            if fault == "partial":
                weights = {name: w for name, w in weights.items() if "layers.1.mlp" not in name}
        for name in held.keys() & weights.keys() if fault != "nothing" else []:
            held[name].data.copy_(weights[name])

    def add_adapter(self, key, path):
        if key not in self.adapters:
            last = [*self.adapters.values()][-1:] or [self.module]
            loaded = peft.PeftModel.from_pretrained(copy.deepcopy(self.module), path)
            self.adapters[key] = last[0] if self.fault(len(self.loads)) == "nothing" else loaded
            self.loads.append("adapter")

    def reset_prefix_cache(self):
        if self.fault(len(self.loads) - 1) == "cache":
            return False
        self.cached.clear()
        return True

    @torch.no_grad()
    def complete(self, prompt, given, adapter=None):
        """The tokens, each one's top log-probs, and the prompt's log-probs."""
        module = self.adapters[adapter] if adapter else self.module
        if "prompt_logprobs" in given:
            rows = module(input_ids=torch.tensor([prompt])).logits[0, :-1].float().log_softmax(-1)
            scored = [{t: float(row[t])} for t, row in zip(prompt[1:], rows, strict=True)]
            return [], [], [None, *scored]
        module = self.cached.setdefault(tuple(prompt), module)
        self.generated.append(given)
        generator, tokens, tops = torch.Generator().manual_seed(given["seed"]), [], []
        stops = given["stop_token_ids"] + [module.config.eos_token_id] * (not given["ignore_eos"])
        while len(tokens) < given["max_tokens"] and not (tokens and tokens[-1] in stops):
            logits = module(input_ids=torch.tensor([[*prompt, *tokens]])).logits[0, -1].float()
            for token, bias in (given["logit_bias"] or {}).items():
                logits[int(token)] += bias
            if given["temperature"]:
                logits = _truncated(logits / given["temperature"], given["top_k"], given["top_p"])
            row = logits.log_softmax(-1)
            drawn = torch.multinomial(row.exp(), 1, generator=generator)
            tokens.append(int(drawn if given["temperature"] else row.argmax()))
            shown = [tokens[-1], *row.topk(given["logprobs"]).indices.tolist()]
            tops.append(dict(zip(shown, row[shown].tolist(), strict=True)))
        return tokens, tops, None


def _truncated(logits, top_k, top_p):
    if top_k:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
    ordered, ids = logits.softmax(-1).sort(descending=True)
    dropped = ids[ordered.cumsum(-1) - ordered >= top_p] if top_p < 1 else ids[:0]
    return logits.index_fill(0, dropped, -torch.inf)


def install(put=sys.modules.__setitem__, fault=lambda load: None, wakes_with_initial=False):
    """Make `import vllm` give the stand-in. Returns the list of the `LLM`s that get made."""
    made = []

    class LLM:
        def __init__(self, model, **arguments):
            assert torch.distributed.is_initialized()
            assert arguments["load_format"] == "dummy"
            module = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
            module.to(getattr(torch, arguments["dtype"])).eval()
            self.engine, self.arguments = Engine(module, fault), arguments
            self.asleep, self.naps = False, 0
            self.reports_usage = os.environ.get("VLLM_NO_USAGE_STATS") != "1"
            shutdown = weakref.finalize(self, lambda: torch.distributed.destroy_process_group())
            core = SimpleNamespace(shutdown=shutdown)
            self.llm_engine = SimpleNamespace(remove_lora=lambda _: True, engine_core=core)
            self.reset_prefix_cache = self.engine.reset_prefix_cache
            made.append(self)

        def collective_rpc(self, method, kwargs=None):
            assert not self.asleep
            self.engine.rpc(method, **kwargs or {})

        def sleep(self, level):
            assert self.arguments["enable_sleep_mode"]
            self.asleep, self.naps = True, self.naps + 1
            if level == 2 or wakes_with_initial:
                self.engine.module.load_state_dict(self.engine.initial)

        def wake_up(self):
            self.asleep = False

        def generate(self, prompts, parameters, use_tqdm, lora_request):
            assert not self.asleep
            if adapter := lora_request and lora_request.lora_int_id:
                self.engine.add_adapter(adapter, lora_request.lora_path)
            pairs = zip(prompts, parameters, strict=True)
            return [
                _output(*self.engine.complete(p["prompt_token_ids"], g, adapter)) for p, g in pairs
            ]

    def request(name, number, path):
        return SimpleNamespace(lora_int_id=number, lora_path=path)

    arguments = make_dataclass("EngineArgs", ["max_model_len", "enforce_eager"])
    for name, members in {
        "vllm": {"LLM": LLM, "SamplingParams": dict, "EngineArgs": arguments},
        "vllm.lora.request": {"LoRARequest": request},
    }.items():
        module = ModuleType(name)
        vars(module).update(members, __spec__=importlib.machinery.ModuleSpec(name, None))
        put(name, module)
    return made


def _output(tokens, tops, scored):
    def wrapped(rows):
        return [row and {t: SimpleNamespace(logprob=p) for t, p in row.items()} for row in rows]

    sample = SimpleNamespace(token_ids=tokens, logprobs=wrapped(tops))
    return SimpleNamespace(outputs=[sample], prompt_logprobs=wrapped(scored or []))


@contextmanager
def server(module, fault=lambda load: None, length=1024, lora=16, dev=True, parallel=None, **flags):
    """Yields the engine, with its `url`. Set `dead` to have it fail every request.

    The replicas that `parallel` asks for take turns, and only the first learns of an adapter.
    """
    parallel = {"data_parallel_size": 1, "_api_process_count": 1} | (parallel or {})
    replicas = cycle(range(max(parallel.values())))
    engine = Engine(module, fault)
    engine.dead, engine.paused, engine.tag, engine.names = False, False, "default", set()
    config = {
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "dtype": "torch.float32",
        "quantization": None,
        "hf_overrides": {},
        "max_logprobs": 512,
    } | flags

    def completions(body):
        assert not engine.paused
        if body["model"] not in ("tiny", *(() if next(replicas) else engine.names)):
            return 404, {"error": "no such model"}
        adapter = body["model"] if body["model"] in engine.names else None
        tokens, tops, scored = engine.complete(body["prompt"], body, adapter)
        tops = [{f"token_id:{t}": max(p, -9999.0) for t, p in top.items()} for top in tops]
        scored = [row and {t: {"logprob": p} for t, p in row.items()} for row in scored or []]
        choice = {"token_ids": tokens, "logprobs": {"top_logprobs": tops}}
        return {"choices": [choice | {"prompt_logprobs": scored}]}

    def route(path, body):
        match path if dev or path.startswith("/v1/") else None:
            case "/v1/models":
                cards = [{"id": name, "parent": "tiny"} for name in engine.names]
                return {"data": [*cards, {"id": "tiny", "parent": None, "max_model_len": length}]}
            case "/v1/completions":
                return completions(body)
            case "/server_info":
                lora_config = {"max_lora_rank": lora} if lora else None
                whole = {"model_config": config, "lora_config": lora_config}
                whole["load_config"] = {"load_format": config.get("load_format", "auto")}
                whole["parallel_config"] = {
                    "worker_cls": config.get("worker", "Worker"),
                    **parallel,
                }
                return {
                    "vllm_config": whole,
                    "vllm_env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": lora},
                }
            case "/pause" | "/resume":
                engine.paused = path == "/pause"
            case "/collective_rpc":
                assert engine.paused
                engine.rpc(body["method"], **body.get("kwargs", {}))
            case "/reset_prefix_cache":
                return {"success": engine.reset_prefix_cache()}
            case "/update_weight_version":
                engine.tag = body["new_version"]
            case "/weight_info":
                return {"weight_version": engine.tag}
            case "/v1/load_lora_adapter":
                engine.add_adapter(body["lora_name"], body["lora_path"])
                engine.names.add(body["lora_name"])
                return b"Success"
            case "/v1/unload_lora_adapter":
                engine.names.remove(body["lora_name"])
                return b"Success"
            case _:
                return 404, {"detail": "Not Found"}
        return {}

    def answer(path, body, _headers):
        with engine.lock:
            return (503, b"gone") if engine.dead else route(path.partition("?")[0], body)

    with serving.serve(answer) as engine.url:
        yield engine
