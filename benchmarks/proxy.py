"""A proxy on this machine that counts HTTP requests, and holds each back as a distance would."""

import re
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit

_CHUNK_BYTES = 1 << 20


class DelayingProxy(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, endpoint, seconds, kind_of):
        """`kind_of` names the counter for a request's line and headers."""
        super().__init__(("127.0.0.1", 0), _Relay)
        address = urlsplit(endpoint)
        if address.scheme != "http":
            raise SystemExit("--latency needs a plain http:// endpoint")
        self.upstream = address.hostname, address.port or 80
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.seconds, self.kind_of, self.kinds = seconds, kind_of, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def take_counts(self):
        kinds, self.kinds = self.kinds, []
        return Counter(kinds)


class _Relay(StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with socket.create_connection(self.server.upstream) as service, suppress(OSError):
            service.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._answer, args=[service], daemon=True).start()
            while head := self._head():
                self.server.kinds.append(self.server.kind_of(head.decode("latin-1")))
                time.sleep(self.server.seconds)
                service.sendall(head)
                length = re.search(rb"(?im)^content-length: *([0-9]+)", head)
                left = int(length[1]) if length else 0
                while left and (chunk := self.rfile.read1(min(left, _CHUNK_BYTES))):
                    service.sendall(chunk)
                    left -= len(chunk)
            service.shutdown(socket.SHUT_RDWR)

    def _head(self):
        lines = [self.rfile.readline()]
        while lines[-1].strip():
            lines.append(self.rfile.readline())
        return b"".join(lines)

    def _answer(self, service):
        buffer = memoryview(bytearray(_CHUNK_BYTES))
        with suppress(OSError):
            while count := service.recv_into(buffer):
                self.connection.sendall(buffer[:count])
            self.connection.shutdown(socket.SHUT_RDWR)
