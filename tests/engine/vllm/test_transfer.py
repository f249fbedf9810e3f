"""Weights on their way to servers: to a stand-in for each of vLLM's backends, and to vLLM."""

import json
import queue
import sys
from contextlib import ExitStack, closing, nullcontext
from dataclasses import make_dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import etude
from etude.config.tables.endpoint import EndpointSettings
from etude.engine.vllm.transfer import Transfer
from etude.errors import EndpointError, ScoringError
from etude.remote.endpoint import Endpoint

import real_vllm
import serving
import tiny

SPARSE = ["sparse_disk", "sparse_nccl"]
WIRES = {}  # a group's port → the tensors on their way


class StandIn:
    """The weight routes of vLLM 0.36, with what its backends refuse."""

    def __init__(self, backend, batches=True):
        self.backend, self.batches, self.failing = backend, batches, set()
        self.restart()

    def restart(self):
        self.weights, self.tag, self.loads = {}, "default", []
        self.path = self.info = self.copy = None
        self.active, self.loaded = False, 0

    def answer(self, path, body, _headers):
        try:
            return self.route(path.partition("?")[0], body) or {}
        except (AssertionError, OSError) as error:
            return 500, {"error": str(error)}

    def route(self, path, body):
        if path == "/update_weights":
            was_active, self.active = self.active, False  # a failure ends the update
            assert was_active
        assert path not in self.failing, "it broke"
        match path:
            case "/server_info":
                config = self.backend and {"backend": self.backend}
                return {"vllm_config": {"weight_transfer_config": config}}
            case "/weight_info":
                return {"weight_version": self.tag}
            case "/update_weight_version":
                self.tag = body["new_version"]
            case "/get_world_size":
                return {"world_size": 2}
            case "/collective_rpc" if body["method"] == "reset_weights":
                self.weights = {}
            case "/collective_rpc":
                self.path = Path(body["kwargs"]["weights_path"])
                self.weights = self.read()
                self.loads.append("folder")
            case "/init_weight_transfer_engine":
                self.info, self.copy = body["init_info"], None
                if "nccl" in self.backend:
                    assert (self.info["rank_offset"], self.info["world_size"]) == (1, 3)
            case "/start_weight_update" | "/finish_weight_update":
                assert self.active == (path == "/finish_weight_update")
                self.active = not self.active
            case "/update_weights":
                assert self.info
                getattr(self, self.backend)(**body["update_info"])
                self.active = True
                self.loads.append(self.backend)

    def read(self):
        return {name: w.clone() for name, w in load_file(self.path / "model.safetensors").items()}

    def sparse_disk(self, version):
        assert version >= self.loaded
        if self.copy is None:
            self.copy, self.applied = self.read(), 0
        for self.applied in range(self.applied + 1, version + 1):  # noqa: B020
            path = Path(self.info["patch_dir"]) / f"patch-{self.applied:012d}.safetensors"
            with safe_open(path, "pt") as file:
                assert file.metadata()["format"] == "sparse_disk/1"
                entries = json.loads(file.metadata()["patches"])
                for group in {entry["group"] for entry in entries}:
                    members = [entry for entry in entries if entry["group"] == group]
                    counts = [entry["count"] for entry in members]
                    places = file.get_tensor(f"{group}.indices").split(counts)
                    values = file.get_tensor(f"{group}.values").split(counts)
                    for entry, *change in zip(members, places, values, strict=True):
                        self.patch(self.copy[entry["name"]], entry["shape"], *change)
        self.weights, self.loaded = {name: w.clone() for name, w in self.copy.items()}, version

    def patch(self, weight, shape, places, values):
        assert ([*weight.shape], weight.dtype, places.dtype) == (shape, values.dtype, torch.int32)
        assert (places.diff() > 0).all()
        weight.view(-1)[places] = values

    def receive(self, dtype, shape):
        tensor = WIRES.setdefault(self.info["master_port"], queue.Queue()).get(timeout=10)
        assert (tensor.dtype, [*tensor.shape]) == (getattr(torch, dtype), shape)
        return tensor

    def nccl(self, names, dtype_names, shapes):
        self.weights = dict(zip(names, map(self.receive, dtype_names, shapes), strict=True))

    def sparse_nccl(self, names, dtype_names, shapes, num_updates_list, **more):
        assert names
        assert more == ({"wire_batch_bytes": 1} if self.batches else {})
        for name, dtype, shape, n in zip(names, dtype_names, shapes, num_updates_list, strict=True):
            places, values = self.receive("int32", [n]), self.receive(dtype, [n])
            assert not values.isnan().any()
            self.patch(self.weights[name], shape, places, values)


class Run:
    """What a run does with its servers, without the pauses."""

    def __init__(self, folder, endpoints, name="aa"):
        self.endpoints, self.name = endpoints, name
        self.transfer = Transfer(folder, torch.device("cpu"), endpoints)
        self.number = self.transfer.first_number - 1

    def sync(self, weights, to=None):
        self.number += 1
        self.transfer.prepare(iter(weights.items()), self.tag)
        for endpoint in self.endpoints if to is None else to:
            self.send(endpoint)
        return self.transfer.share

    @property
    def tag(self):
        return f"etude-{self.name}-{self.number}-0"

    def send(self, endpoint):
        self.transfer.send(endpoint)
        endpoint.request("../update_weight_version", {"new_version": self.tag})


def connect(url):
    return closing(Endpoint("vllm", EndpointSettings(url=url, retries=0)))


@pytest.fixture
def started(tmp_path, monkeypatch):
    """Gives a run, and a stand-in for each backend named. NCCL is a queue."""

    def join(host, port, rank, size, device):
        assert (host, rank, size) == ("127.0.0.1", 0, 3)
        wire = WIRES.setdefault(port, queue.Queue())
        return SimpleNamespace(
            broadcast=lambda tensor, source, stream: wire.put(tensor.clone()),
            destroy=lambda: WIRES.pop(port),
        )

    def begin(*backends, batches=True):
        info = make_dataclass("Info", ["names"] + ["wire_batch_bytes"] * batches)
        engine = SimpleNamespace(SparseNCCLWeightTransferUpdateInfo=info)
        package = "vllm.distributed.weight_transfer"
        monkeypatch.setitem(sys.modules, package, SimpleNamespace(sparse_nccl_engine=engine))
        common = SimpleNamespace(stateless_init_process_group=join)
        monkeypatch.setitem(sys.modules, f"{package}.nccl_common", common)
        servers = [StandIn(backend, batches) for backend in backends]
        urls = [stack.enter_context(serving.serve(server.answer)) for server in servers]
        run = Run(tmp_path / "first", [stack.enter_context(connect(url)) for url in urls])
        stack.callback(run.transfer.close)
        return run, *servers

    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    with ExitStack() as stack:
        yield begin
    assert not WIRES


def initial():
    """Of 40,400 bytes, in two types."""
    torch.manual_seed(0)
    weights = {name: torch.randn(100, 100).bfloat16() for name in ("up", "down")}
    return weights | {"bias": torch.zeros(100)}


def nudge(weights, count=10):
    """Change so many of each tensor, in place, as an optimiser does."""
    for weight in weights.values():
        weight.view(-1)[torch.randperm(weight.numel())[:count]] += 1
    return weights


def assert_holds(server, weights):
    assert server.weights.keys() == weights.keys()
    for name, weight in weights.items():
        assert server.weights[name].view(torch.uint8).equal(weight.view(torch.uint8))


@pytest.mark.parametrize(
    ("backend", "loads"),
    [
        (None, "folder folder folder folder folder"),
        ("ipc", "folder folder folder folder folder"),
        ("nccl", "nccl nccl nccl nccl nccl"),
        ("sparse_nccl", "folder sparse_nccl sparse_nccl folder sparse_nccl"),
        ("sparse_disk", "folder sparse_disk sparse_disk folder sparse_disk"),
    ],
)
def test_only_changed_weights_go_where_that_is_fewer_bytes(backend, loads, started, tmp_path):
    (run, server), weights, shares = started(backend), initial(), []
    # With its place, a bf16 weight takes three times its bytes.
    for count in (0, 10, 3200, 3400, 10):
        shares.append(run.sync(nudge(weights, count)))
        assert_holds(server, weights)
        assert len([*tmp_path.glob("first/whole-*")]) <= 1
    assert server.loads == loads.split()
    patches = [200 / 40_400, 39_200 / 40_400]
    if backend == "sparse_disk":
        patches = [pytest.approx(share + 0.015, abs=0.005) for share in patches]  # for its header
        assert (
            shares[4] == (tmp_path / "first/patch-000000000005.safetensors").stat().st_size / 40_400
        )
    assert shares == ([1, *patches, 1, patches[0]] if backend in SPARSE else [1] * 5)


def test_sparse_nccl_before_it_had_batches(started):
    (run, server), weights = started("sparse_nccl", batches=False), initial()
    run.sync(weights)
    assert run.sync(nudge(weights)) < 0.01
    assert_holds(server, weights)


@pytest.mark.parametrize("backend", SPARSE)
def test_no_change_and_changes_that_only_the_bits_show(backend, started):
    (run, server), weights = started(backend), initial()
    run.sync(weights)
    assert run.sync(weights) < 0.005
    for value in (-0.0, torch.nan, 1.0):  # sparse_nccl refuses a NaN
        weights["bias"][3] = value
        assert (run.sync(weights) == 1) == (backend == "sparse_nccl" and value is torch.nan)
        assert_holds(server, weights)


@pytest.mark.parametrize("backend", SPARSE)
def test_a_server_that_restarted_or_missed_a_version_gets_all_and_then_patches(backend, started):
    (run, steady, other), weights = started(backend, backend), initial()
    run.sync(weights)
    other.restart()  # before its backend was ever set up
    assert run.sync(nudge(weights)) == 1
    assert run.sync(nudge(weights)) < 0.1
    run.sync(nudge(weights), to=run.endpoints[:1])
    run.sync(nudge(weights))
    assert_holds(other, weights)
    assert other.loads == ["folder", backend, "folder"]
    other.restart()
    run.send(run.endpoints[1])  # between two syncs
    assert_holds(other, weights)
    run.sync(nudge(weights))
    assert (steady.loads, other.loads) == (["folder"] + [backend] * 5, ["folder", backend])
    assert_holds(steady, weights)
    assert_holds(other, weights)


@pytest.mark.parametrize("backend", [None, "nccl"])
def test_a_server_that_is_back_gets_the_version_with_no_new_gather(backend, started):
    (run, server), weights = started(backend), initial()
    run.sync(weights)
    server.restart()
    run.send(run.endpoints[0])
    assert_holds(server, weights)
    assert server.loads == [backend or "folder"]


@pytest.mark.parametrize("backend", [*SPARSE, "nccl"])
@pytest.mark.parametrize("route", ["/init_weight_transfer_engine", "/update_weights"])
def test_a_failing_backend_gives_way_to_the_folder_with_a_warning(backend, route, started, caplog):
    (run, server), weights = started(backend), initial()
    server.failing = {route}
    for _ in range(5):
        assert run.sync(nudge(weights)) == 1
        assert_holds(server, weights)
    assert caplog.text.count(f"{backend} failed at") == 2  # and then it is tried no more
    WIRES.clear()  # of groups that only one side joined


@pytest.mark.parametrize("backend", SPARSE)
def test_what_a_failed_sync_left_is_never_patched(backend, started):
    (run, server), weights = started(backend), initial()
    run.sync(weights)
    server.failing = {"/update_weights", "/collective_rpc"}
    with pytest.raises(EndpointError, match="it broke"):
        run.sync(nudge(weights))
    server.failing, server.weights = set(), {}
    run.sync(weights)
    assert_holds(server, weights)

    def interrupted():
        yield "up", weights["up"]
        raise ScoringError("a gather failed")

    nudge(weights)
    with pytest.raises(ScoringError):
        run.sync(SimpleNamespace(items=interrupted))
    run.sync(weights)
    assert_holds(server, weights)


@pytest.mark.parametrize("killed", [False, True])
def test_a_later_run_patches_the_same_server(killed, started, tmp_path):
    (run, server), weights = started("sparse_disk"), initial()
    for _ in range(6):
        run.sync(nudge(weights))
    if killed:  # in an update, before the server had its tag
        run.number += 1
        run.transfer.prepare(iter(nudge(weights).items()), run.tag)
        run.transfer.send(run.endpoints[0])
        server.active = True
    later, weights, server.loads = Run(tmp_path / "later", run.endpoints, "bb"), initial(), []
    for _ in range(3):
        later.sync(nudge(weights))
        assert_holds(server, weights)
    assert server.loads == ["folder", "folder" if killed else "sparse_disk", "sparse_disk"]


def test_servers_with_different_backends_get_files(started, caplog):
    run, *servers = started("sparse_disk", None)
    for weights in (initial(), nudge(initial())):
        run.sync(weights)
    assert [server.loads for server in servers] == [["folder", "folder"]] * 2
    assert "share no backend" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, pytest.param(2, marks=pytest.mark.matrix)])
def test_after_patches_a_real_server_holds_the_saved_model_bit_for_bit(shards, tmp_path):
    module = real_vllm.model().bfloat16()
    model, before = tiny.save(tmp_path / "model", module), module.state_dict()
    flags = {"dtype": "bfloat16", "tensor_parallel_size": shards, **real_vllm.SPARSE}
    with real_vllm.serve(model, **flags) as [server]:
        changes = {
            "model": model,
            "precision": "bf16",
            "optim.lr": 1e-6,
            "data.eval": tiny.ROWS[:1],
        }
        changes |= {"sample.engine": "vllm", "vllm.url": server.url, "sample.max_new_tokens": 4}
        for steps in (3, 5):  # and resumed
            result = etude.train(**tiny.settings("grpo", tmp_path / "run", steps=steps, **changes))
            assert server.differing(load_file(result.model / "model.safetensors"))[0] == 0
            assert 0 < result.metrics[-1]["sampling/sync_bytes"] < 0.1
        differing, total = server.differing(before)
        assert 0 < differing < 0.1 * total
