"""Serve the page on loopback, to whoever has its token.

No request names a file: paths are matched, never opened. The token is in each request's address,
and not in a cookie, which a browser would send to other users' ports too.
"""

import re
import secrets
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl

from etude.commands.view.document import document, encoded
from etude.commands.view.report import Report
from etude.errors import InputError, os_explained
from etude.hiding import hide
from etude.runs.folder import KINDS

# Another site can point its own name at loopback, and would then send that name. Any port is
# allowed, for the sake of tunnels.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_SAMPLES = re.compile(rf"/samples/([0-9]{{1,4}})/({'|'.join(KINDS)})/([0-9]{{1,12}})")
_NO_TOKEN = "Open the address that etude view printed, with its token. Each start has a new one."


class ReportServer(ThreadingHTTPServer):
    def __init__(self, report: Report, port: int) -> None:
        self.report, self.page = report, document()
        self.overview = lru_cache(maxsize=1)(self._overview)
        self.overview(report.version())  # a damaged run is reported before anything is served
        fix = "Choose another, or leave it out to take any free one."
        with os_explained(f"--port: cannot listen on {port}", fix):
            super().__init__(("127.0.0.1", port), _Handler)
        self.token = secrets.token_hex(24)
        self.url = f"http://127.0.0.1:{self.server_port}/?token={self.token}"

    def _overview(self, version: str) -> bytes:
        return encoded(self.report.overview() | {"version": version})


class _Handler(BaseHTTPRequestHandler):
    server: ReportServer

    def do_GET(self) -> None:
        (path, _, query), report = self.path.partition("?"), self.server.report
        token = dict(parse_qsl(query)).get("token", "")
        try:
            if not _OWN_HOST.fullmatch(self.headers.get("Host", "")):
                self._refuse(HTTPStatus.FORBIDDEN, "Open this page as 127.0.0.1 or localhost.")
            elif not secrets.compare_digest(token.encode(), self.server.token.encode()):
                self._refuse(HTTPStatus.FORBIDDEN, _NO_TOKEN)
            elif path == "/":
                self._send(self.server.page, "text/html")
            elif path == "/version":
                self._send(encoded(report.version()))
            elif path == "/overview":
                self._send(self.server.overview(report.version()))
            elif (match := _SAMPLES.fullmatch(path)) and int(match[1]) < len(report.folders):
                self._send(encoded(report.samples(int(match[1]), match[2], int(match[3]))))
            else:
                self._refuse(HTTPStatus.NOT_FOUND, "There is no such page.")
        except InputError as error:
            self._refuse(HTTPStatus.INTERNAL_SERVER_ERROR, hide(str(error)))

    def _refuse(self, status: HTTPStatus, why: str) -> None:
        self._send(why.encode(errors="replace"), "text/plain", status)

    def _send(self, content: bytes, kind: str = "application/json", status: int = 200) -> None:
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
