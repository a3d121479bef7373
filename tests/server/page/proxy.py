"""A proxy in front of a real server, through which a test scripts the chat page's replies.

Requests that have no script are forwarded, with the server's own `Host` as nginx would send it.
"""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue

from tests.support.servers import TIMEOUT, wait_until


def chunk(finish_reason=None, total_tokens=2, **delta):
    usage = {"completion_tokens": 1, "total_tokens": total_tokens}
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}], "usage": usage}


class Script:
    """A scripted response, whose connection stays open until the test finishes or drops it."""

    def __init__(self, status, media_type):
        self.status, self.media_type = status, media_type
        self.pieces = SimpleQueue()

    def send(self, *events):
        self.pieces.put("".join(f"data: {json.dumps(event)}\n\n" for event in events))
        return self

    def finish(self, reason="stop", total_tokens=2):
        self.send(chunk(reason, total_tokens))
        self.pieces.put("data: [DONE]\n\n")
        self.drop()

    def drop(self):
        self.pieces.put(None)


class Proxy(ThreadingHTTPServer):
    """Answers POST requests from `scripts`, in order, and forwards all other requests."""

    request_queue_size = 32

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.scripts = []
        self.bodies = []
        """The JSON bodies of the requests that got a scripted response."""

    def reply(self, *pieces):
        self.scripts.append(Script(200, "text/event-stream"))
        opening = chunk(role="assistant", content="")
        return self.scripts[-1].send(opening, *(chunk(content=piece) for piece in pieces))

    def refuse(self, status, message="refused", code=None):
        """Scripts an error response. Without a message, its body is HTML, like a proxy's."""
        script = Script(status, "application/json" if message else "text/html")
        error = json.dumps({"error": {"message": message, "code": code}})
        script.pieces.put(error if message else "<h1>Gateway</h1>")
        self.scripts.append(script)
        return script

    def wait_until_asked(self):
        wait_until(lambda: len(self.bodies) == len(self.scripts))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._forward(b"")

    def do_POST(self):
        proxy, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if len(proxy.bodies) == len(proxy.scripts):
            self._forward(body)
            return
        script = proxy.scripts[len(proxy.bodies)]
        proxy.bodies.append(json.loads(body))
        pieces = iter(lambda: script.pieces.get(timeout=TIMEOUT), None)
        self._answer(script.status, {"Content-Type": script.media_type}, map(str.encode, pieces))

    def _forward(self, body):
        headers = {name: value for name, value in self.headers.items() if name != "Host"}
        send = self.server.upstream.http.request
        response = send(self.command, self.path, content=body, headers=headers)
        self._answer(response.status_code, response.headers, [response.content])

    def _answer(self, status, headers, pieces):
        with suppress(ConnectionError):  # the page may have stopped reading
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            for piece in pieces:
                self.wfile.write(piece)


@contextmanager
def run_proxy(upstream):
    with Proxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02]).start()
        try:
            yield proxy
        finally:
            for script in proxy.scripts:
                script.drop()
            proxy.shutdown()
