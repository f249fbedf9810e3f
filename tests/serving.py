"""A JSON server on loopback, for tests of what etude asks of an endpoint."""

import json
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import GeneratorType


@contextmanager
def serve(answer):
    """Yields the /v1 url. `answer(path, body, headers)` gives a reply, or (status, reply),
    or (status, reply, headers). A generator's bytes are sent as they come.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = answer(self.path, json.loads(sent) if sent else None, self.headers)
            status, reply, *headers = reply if isinstance(reply, tuple) else (200, reply)
            if isinstance(reply, GeneratorType):
                self.send_response(status)
                self.end_headers()
                with closing(reply), suppress(ConnectionError):
                    self.wfile.writelines(reply)
                return
            content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            for name, value in dict(*headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
