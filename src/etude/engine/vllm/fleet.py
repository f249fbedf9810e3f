"""vLLM's servers as one backend: which of them takes a job, and what happens when one dies."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from etude.engine.decode.session import wait_for_any
from etude.engine.load.writing import Weights
from etude.engine.vllm.backend import Backend, Chunk, Receive, VllmJob, VllmPlan
from etude.engine.vllm.server import Server, expecting_vllm
from etude.engine.vllm.transfer import Transfer
from etude.errors import EndpointError
from etude.remote.endpoint import INVALID, Endpoint
from etude.system.signals import abandonable
from etude.system.threads import map_on_threads

log = logging.getLogger(__name__)

T = TypeVar("T")
_HOMES = 1 << 16  # the latest groups, whose servers are remembered


class Fleet(Backend):
    """Rank 0 sends the weights, and every rank shares out its own jobs."""

    shared = True

    def __init__(
        self, plan: VllmPlan, urls: Sequence[str], folder: Path, vet: Callable[[Endpoint], None]
    ) -> None:
        """`vet` raises EndpointError for a server that was started with the wrong flags."""
        self._plan, self._mesh, self._vet = plan, plan.hardware.mesh, vet
        self._servers = [Server(plan, url) for url in urls]
        self._up: list[Server] = []  # on rank 0, those that hold the last version
        self._faults: dict[Server, int] = {}  # for each of those, how many in a row this rank saw
        self._homes: dict[object, Server] = {}
        self._tag = self._base = ""
        self._transfer, self.first_number = None, 0
        with self._mesh.together():
            if not self._mesh.rank:
                endpoints = [server.endpoint for server in self._call_roll()]
                self._transfer = Transfer(folder, plan.hardware.device, endpoints)
                self.first_number = self._transfer.first_number

    def awake(self) -> AbstractContextManager[bool]:
        return nullcontext(False)

    def _on_each(self, servers: Sequence[Server], work: Callable[[Server], T]) -> dict[Server, T]:
        """Do it on all at once. Those where it fails are left out, until the next sync."""

        def attempt(server: Server) -> T | EndpointError:
            try:
                with expecting_vllm(server.endpoint):
                    return work(server)
            except EndpointError as error:
                return error

        with abandonable():
            results = [*zip(servers, map_on_threads(attempt, servers, len(servers)), strict=True)]
        passed = {s: result for s, result in results if not isinstance(result, EndpointError)}
        failed = {s: result for s, result in results if isinstance(result, EndpointError)}
        if not passed:
            raise self._none_left(map(str, failed.values()))
        for server, error in failed.items():
            if server in self._up or str(error) != server.problem:
                log.warning("%s The run goes on without that server until it is back.", error)
            server.problem = str(error)
        self._up = [*passed]
        return passed

    def _none_left(self, problems: Iterable[str]) -> EndpointError:
        first = ["vllm: no server is left."] * (len(self._servers) > 1)
        return EndpointError("\n".join([*first, *problems]))

    def _call_roll(self) -> dict[Server, bool]:
        """The servers that answer, and whether each holds the last version."""

        def holds(endpoint: Endpoint) -> bool:
            if not (held := endpoint.request("../weight_info")["weight_version"] == self._tag):
                self._vet(endpoint)
            return bool(held)

        try:
            return self._on_each(self._servers, lambda server: holds(server.quick))
        except EndpointError:  # which is worth waiting for only if there is no other
            return self._on_each(self._servers, lambda server: holds(server.endpoint))

    def load_weights(self, weights: Weights, tag: str) -> float:
        self._base = tag
        if self._transfer:
            self._transfer.prepare(weights, tag)
        self._update(tag, None)
        return self._transfer.share if self._transfer else 0.0

    def load_adapter(self, folder: Path, tag: str) -> None:
        self._update(tag, folder)

    def _update(self, tag: str, adapter: Path | None) -> None:
        def update(server: Server) -> None:
            assert self._transfer
            if adapter:
                server.unload_adapters()
            server.pause("keep" if holds[server] and not adapter else "abort")
            if not (adapter and holds[server]):
                self._transfer.send(server.endpoint)
            if adapter:
                server.load_adapter(adapter, tag)
            server.resume(tag)

        # A job that began before the pause may time out in it, which is no fault of its server's.
        self._faults = {}
        if self._transfer:
            holds = self._call_roll()
            self._on_each([*holds], update)
        self._tag = tag

    def score(self, ids: Sequence[int]) -> dict[str, list[float]]:
        adapter = None if self._tag == self._base else self._tag
        scores = self._on_each(self._up, lambda s: s.score(ids, adapter)) if self._up else {}
        return {server.endpoint.url: scored for server, scored in scores.items()}

    @contextmanager
    def serving(self) -> Iterator[None]:
        places = self._mesh.broadcast([*map(self._servers.index, self._up)])
        # Of servers with equal loads, each rank prefers another.
        first = self._mesh.rank * len(places) // self._mesh.size
        self._faults = {self._servers[place]: 0 for place in places[first:] + places[:first]}
        for server in self._servers:
            for stream in () if server in self._faults else [*server.streams]:
                stream.cancel()
        yield

    def start(self, job: VllmJob, receive: Receive) -> Callable[[], Any]:
        """A job goes to its group's server, or to the least loaded, of those that fail least."""
        faults, finished = self._faults, False
        counts = dict(faults)  # which other threads change
        if (fewest := min(counts.values())) > self._plan.settings.retries:
            raise self._none_left(server.problem for server in self._servers)
        sound = [server for server, count in counts.items() if count == fewest]
        home = self._homes.pop(job.group, None)
        server = home if home and home in sound else min(sound, key=lambda s: len(s.streams))
        self._homes[job.group] = server
        if len(self._homes) > _HOMES:
            del self._homes[next(iter(self._homes))]

        def arrived(chunk: Chunk) -> None:
            nonlocal finished
            if chunk.tokens:
                faults[server] = 0
            if not finished:
                finished = bool(chunk.finish)
                receive(chunk)

        def ended(stream: Future[None]) -> None:
            if finished:
                return
            error = None if stream.cancelled() else stream.exception()
            if error and (not isinstance(error, EndpointError) or error.status in INVALID):
                return receive(error)
            server.problem = str(error or f"vllm: {server.endpoint.url} broke off a reply.")
            if faults is self._faults and not (faults[server] or stream.cancelled()):
                log.warning("%s Its samples go on from their last tokens.", server.problem)
            faults[server] = max(faults[server], fewest + 1)  # jobs that fail together count once
            receive(Chunk(finish="abort"))

        run = self._tag.rsplit("-", 2)[0]
        stream, abort = server.stream(job, run, self._base, fewest, arrived)
        stream.add_done_callback(ended)
        return abort

    def wait(self, futures: Collection[Future[Any]]) -> None:
        wait_for_any(futures)

    def close(self) -> None:
        for server in self._servers:
            server.close()
        if self._transfer:
            self._transfer.close()
