"""A proxy in front of moto, which notes each request and can make any of them fail."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

DROP, LOSE_ANSWER, CUT_BODY = "drop", "lose the answer", "cut the body"


class Request(NamedTuple):
    method: str
    target: str
    headers: dict


class Refusal(NamedTuple):
    status: int
    code: str
    message: str = ""
    headers: dict | None = None


class Proxy(ThreadingHTTPServer):
    """`fault` gets each request, may change its headers, and returns what is to go wrong."""

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.turn = threading.Lock()
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.requests, self.fault, self.page_size = [], lambda request: None, None

    def before_body(self):
        """A test may stall here."""

    def handle_error(self, *_):
        """Clients hang up."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        self.server.before_body()
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {k.lower(): v for k, v in self.headers.items() if k.lower() != "expect"}
        request = Request(self.command, unquote(self.path), headers)
        with proxy.turn:  # moto is not safe for several requests at once.
            proxy.requests.append(request)
            fault = proxy.fault(request)
            if isinstance(fault, Refusal):
                text = f"<Error><Code>{fault.code}</Code><Message>{fault.message}</Message></Error>"
                answer = (
                    fault.status,
                    [("Content-Length", len(text)), *(fault.headers or {}).items()],
                    text.encode(),
                )
            elif fault != DROP:
                answer = self._forward(headers, body)
        self.close_connection = fault in (DROP, LOSE_ANSWER, CUT_BODY)
        if fault not in (DROP, LOSE_ANSWER):
            status, fields, data = answer
            self.send_response_only(status)
            for name, value in fields:
                if name.lower() != "connection":
                    self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(data[: len(data) // 2] if fault == CUT_BODY else data)

    def _forward(self, headers, body):
        size = self.server.page_size
        paging = f"&max-keys={size}" if size and "delimiter=" in self.path else ""
        connection = http.client.HTTPConnection(*self.server.upstream)
        try:
            connection.request(self.command, self.path + paging, body, headers)
            response = connection.getresponse()
            return response.status, response.getheaders(), response.read()
        finally:
            connection.close()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay  # noqa: N815

    def log_message(self, *_):
        pass
