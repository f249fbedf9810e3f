"""Serve the page on loopback, to whoever has its token.

No request names a file. The token is in each request's address, and not in a cookie, which a
browser would send to other users' ports too.
"""

import re
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache

from fastapi import FastAPI, HTTPException, Request, Response

from etude.commands.view.document import document, encoded
from etude.commands.view.report import Report
from etude.errors import InputError, os_explained
from etude.hiding import hide
from etude.runs.folder import KINDS
from etude.system.serving import LoopbackServer

# Another site can point its own name at loopback, and would then send that name. Any port is
# allowed, for the sake of tunnels.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_NO_TOKEN = "Open the address that etude view printed, with its token. Each start has a new one."


@contextmanager
def serving(report: Report, port: int = 0) -> Iterator[str]:
    """Yields the page's address, with its token."""
    app = _app(report, token := secrets.token_hex(24))
    fix = "Choose another, or leave it out to take any free one."
    with os_explained(f"--port: cannot listen on {port}", fix):
        server = LoopbackServer(app, port)
    with closing(server):
        yield f"{server.url}/?token={token}"


def _app(report: Report, token: str) -> FastAPI:
    app, page = FastAPI(openapi_url=None, redirect_slashes=False), document()

    @lru_cache(maxsize=1)
    def overview(version: str) -> bytes:
        return encoded(report.overview() | {"version": version})

    @app.middleware("http")
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        if not _LOOPBACK.fullmatch(request.headers.get("host", "")):
            return _refusal(403, "Open this page as 127.0.0.1 or localhost.")
        given = request.query_params.get("token", "")
        if not secrets.compare_digest(given.encode(), token.encode()):
            return _refusal(403, _NO_TOKEN)
        return await answer(request)

    @app.get("/samples/{run:int}/{kind}/{step:int}")
    def samples(run: int, kind: str, step: int) -> Response:
        if run >= len(report.folders) or kind not in KINDS:
            raise HTTPException(404)
        return _response(encoded(report.samples(run, kind, step)))

    app.get("/")(lambda: _response(page, "text/html"))
    app.get("/version")(lambda: _response(encoded(report.version())))
    app.get("/overview")(lambda: _response(overview(report.version())))
    app.add_exception_handler(404, lambda *_: _refusal(404, "There is no such page."))
    app.add_exception_handler(InputError, lambda _, error: _refusal(500, hide(str(error))))
    overview(report.version())  # so that a damaged run is reported before anything is served
    return app


def _refusal(status: int, why: str) -> Response:
    return _response(why.encode(errors="replace"), "text/plain", status)


def _response(content: bytes, kind: str = "application/json", status: int = 200) -> Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return Response(content, status, headers, f"{kind}; charset=utf-8")
