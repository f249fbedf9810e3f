"""Serve the page on loopback. No request names a file: paths are matched, never opened."""

import re
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from etude.commands.view.document import document, encoded
from etude.commands.view.report import Report
from etude.errors import InputError
from etude.runs.folder import KINDS

# Another site can point its own name at loopback, and would then send that name. Any port is
# allowed, for the sake of tunnels.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_SAMPLES = re.compile(rf"/samples/([0-9]{{1,4}})/({'|'.join(KINDS)})/([0-9]{{1,12}})")


class Server(ThreadingHTTPServer):
    def __init__(self, report: Report, port: int) -> None:
        self.report, self.page = report, document()
        self.overview = lru_cache(maxsize=1)(self._overview)
        self.overview(report.version())  # a damaged run is reported before anything is served
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError(
                f"--port: cannot listen on {port}: {error.strerror}. Choose another, or leave it "
                "out to take any free one."
            ) from error
        self.url = f"http://127.0.0.1:{self.server_port}/"

    def _overview(self, version: str) -> bytes:
        return encoded(self.report.overview() | {"version": version})

    def answer(self, path: str) -> bytes | None:
        if path == "/version":
            return encoded(self.report.version())
        if path == "/overview":
            return self.overview(self.report.version())
        if (match := _SAMPLES.fullmatch(path)) and int(match[1]) < len(self.report.folders):
            return encoded(self.report.samples(int(match[1]), match[2], int(match[3])))
        return None


class _Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        try:
            if not _OWN_HOST.fullmatch(self.headers.get("Host", "")):
                self._send(HTTPStatus.FORBIDDEN, b"Open this page as 127.0.0.1 or localhost.")
            elif path == "/":
                self._send(HTTPStatus.OK, self.server.page, "text/html")
            elif content := self.server.answer(path):
                self._send(HTTPStatus.OK, content, "application/json")
            else:
                self._send(HTTPStatus.NOT_FOUND, b"There is no such page.")
        except InputError as error:
            self._send(HTTPStatus.INTERNAL_SERVER_ERROR, str(error).encode(errors="replace"))

    def _send(self, status: HTTPStatus, content: bytes, kind: str = "text/plain") -> None:
        with suppress(ConnectionError):  # the reader has left
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(content)))
            self.send_header("Cache-Control", "no-store")
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, format: str, *args: Any) -> None:
        pass
