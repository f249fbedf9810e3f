import gzip
import socket
import threading
import time
from contextlib import closing, contextmanager, suppress
from itertools import pairwise

import pytest

from etude.config.section import validated
from etude.config.tables.endpoint import EndpointSettings
from etude.errors import EndpointError, InputError
from etude.remote import endpoint
from etude.remote.chat import Chat
from etude.remote.endpoint import Endpoint

from serving import serve

KEY = "sk-se/cret"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(endpoint, "_FIRST_WAIT", 0.02)
    monkeypatch.setenv("ETUDE_API_KEY", KEY)


def ask(url, bodies=({},), **settings):
    with closing(Endpoint("teacher", EndpointSettings(url=url, **settings))) as server:
        return server.map("completions", bodies)


@contextmanager
def raw(write):
    """A server whose reply is whatever `write(connection)` sends."""

    def accept():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    connection.recv(65536)
                    write(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def test_requests_overlap_up_to_the_limit_and_replies_keep_their_order():
    three, active, most = threading.Barrier(3, timeout=20), set(), []

    def answer(path, body, headers):
        active.add(body["n"])
        three.wait()
        most.append(len(active))
        active.remove(body["n"])
        return [path, body, headers["Authorization"]]

    bodies = [{"n": n, "text": "é\ud83d"} for n in range(9)]
    with serve(answer) as url:
        replies = ask(url.removesuffix("/v1"), bodies, concurrency=3)
    assert replies == [["/v1/completions", body, f"Bearer {KEY}"] for body in bodies]
    assert max(most) == 3


def test_passing_faults_are_retried_with_doubling_waits():
    replies, times = iter([(503, {}), (429, {}), b"<html>", b"[" * 10**5, "fine"]), []
    with serve(lambda *_: times.append(time.monotonic()) or next(replies)) as url:
        assert ask(url, retries=4) == ["fine"]
    assert all(b - a >= 0.019 * 2**n for n, (a, b) in enumerate(pairwise(times)))


@pytest.mark.parametrize(
    ("reply", "tries", "message"),
    [
        ((500, {"error": KEY}), 3, "in 3 tries"),
        (b"<html>" + KEY.encode(), 3, "not JSON: <html><hidden>"),
        ((401, b'{"error": "sk-se\\/cret is wrong"}'), 1, "the key in ETUDE_API_KEY"),
        ((404, b"x" * 195 + KEY.encode()), 1, "Check the url"),
    ],
)
def test_a_lasting_fault_ends_every_request_and_never_shows_the_key(reply, tries, message, caplog):
    caplog.set_level("DEBUG")
    seen = []
    with (
        serve(lambda _, body, __: seen.append(body["n"]) or reply) as url,
        pytest.raises(EndpointError, match=message) as raised,
    ):
        ask(url, [{"n": n} for n in range(50)], retries=2, concurrency=1)
    assert seen.count(0) == tries
    assert max(seen) <= 1
    assert "sk-se" not in str(raised.value) + caplog.text


def test_loopback_is_not_asked_through_a_proxy(monkeypatch):
    with serve(lambda *_: {"by": "server"}) as url, serve(lambda *_: {"by": "proxy"}) as proxy:
        monkeypatch.setenv("http_proxy", proxy.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        assert ask(url) == [{"by": "server"}]


def test_an_invalid_request_fails_alone():
    with serve(lambda _, body, __: (400, "too long") if body["n"] else 7) as url:
        fine, refused = ask(url, [{"n": 0}, {"n": 1}])
    assert (fine, refused.status) == (7, 400)
    assert "too long" in str(refused)


@pytest.mark.parametrize(
    ("start", "drip"),
    [(b"", b""), (b"HTTP/1.1 200 OK\r\nX: ", b"x"), (b"HTTP/1.1 200 OK\r\n\r\n", b" ")],
    ids=["silence", "headers", "body"],
)
def test_a_reply_that_never_ends_times_out(start, drip):
    def write(connection):
        connection.sendall(start)
        while not over.wait(0.02):
            connection.sendall(drip)

    over = threading.Event()
    with raw(write) as url, pytest.raises(EndpointError, match=r"timed out after 0\.2 s"):
        ask(url, timeout=0.2, retries=0)
    over.set()


def test_a_server_that_hangs_up_is_dead():
    with raw(lambda _: None) as url, pytest.raises(EndpointError, match=r"teacher: .* 2 tries"):
        ask(url, retries=1)


@pytest.mark.parametrize(
    "values",
    [
        {"url": f"http://me:{KEY.replace('/', '')}@localhost/v1"},
        {"url": f"http://localhost/v1?key={KEY}"},
        {"url": "localhost:8000"},
        {"url": "http://localhost/v1\n"},
        {"url": "http://localhost", "api_key_env": KEY},
        {"url": "http://localhost", "api_key": KEY},
        {"url": "http://localhost", "api_key_env": "NO_SUCH_VARIABLE"},
    ],
)
def test_a_key_in_the_settings_or_a_bad_url_is_refused_without_an_echo(values):
    with pytest.raises(InputError) as raised:
        Endpoint("teacher", validated(EndpointSettings, values, "teacher"))
    assert "sk-se" not in str(raised.value)


@pytest.mark.parametrize("status", [200, 500])
def test_a_huge_reply_is_refused_at_once_by_its_size_when_unpacked(status):
    packed, asked = gzip.compress(b'"' + b"a" * 17_000_000 + b'"', 1), []

    def answer(*_):
        asked.append(1)
        return status, packed, {"Content-Encoding": "gzip"}

    with (
        serve(answer) as url,
        closing(Chat("judge", EndpointSettings(url=url, retries=1), "wise", {})) as chat,
        pytest.raises(EndpointError, match=r"too large.*16 MB"),
    ):
        chat.replies([{}])
    assert len(asked) == 1
