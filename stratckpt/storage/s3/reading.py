"""Ranged reads of one version of an object."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from botocore.exceptions import IncompleteReadError

from stratckpt.errors import StratckptError
from stratckpt.storage.s3.service import Service, key_of, version_of
from stratckpt.storage.store import Extent, Source, Status, StoreError, changed, cut_short

_JOINED_GAP_BYTES = 256 << 10
_JOINED_BYTES = 8 << 20
_LEAST_AHEAD_BYTES, _MOST_AHEAD_BYTES = 32 << 10, 1 << 20
_CHUNK_BYTES = 256 << 10  # urllib3 copies what it receives, which is cheap while it is in cache.


class _Wanted(NamedTuple):
    offset: int
    buffer: memoryview

    @property
    def end(self) -> int:
        return self.offset + len(self.buffer)


class ObjectSource(Source):
    def __init__(
        self, service: Service, path: PurePosixPath, status: Status, *, reads_ahead: bool
    ) -> None:
        """`reads_ahead` is for headers, which are parsed in many short reads."""
        self.name = service.url(path)
        self.status = status
        self._service = service
        self._path = path
        self._reads_ahead = reads_ahead
        self._ahead_bytes = _LEAST_AHEAD_BYTES
        self._fetched: deque[_Wanted] = deque(maxlen=2)  # A header, and a trailer.

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._fill([_Wanted(offset, buffer)])

    def read(self, offset: int, length: int) -> bytes:
        if self._reads_ahead and length and self._held(offset, length) is None:
            last = self._fetched[-1] if self._fetched else None
            is_dense = last and last.offset <= offset <= last.end + self._ahead_bytes
            doubled = min(2 * self._ahead_bytes, _MOST_AHEAD_BYTES)
            self._ahead_bytes = doubled if is_dense else _LEAST_AHEAD_BYTES
            ahead = max(length, min(self._ahead_bytes, self.status.size - offset))
            self._fill([window := _Wanted(offset, memoryview(bytearray(ahead)))])
            self._fetched.append(window)
        return super().read(offset, length)

    def read_ranges(self, extents: Sequence[Extent]) -> list[bytes]:
        wanted = [_Wanted(offset, memoryview(bytearray(length))) for offset, length in extents]
        self._fill(sorted(wanted, key=lambda one: one.offset))
        return [bytes(one.buffer) for one in wanted]

    def read_runs(self, buffer: memoryview, offset: int, run: int, stride: int) -> None:
        starts = enumerate(range(0, len(buffer), run))
        self._fill(_Wanted(offset + n * stride, buffer[at : at + run]) for n, at in starts)

    @contextmanager
    def streaming(self, end: int) -> Iterator[Callable[[memoryview, int], None]]:
        body: Any = None

        def read_into(buffer: memoryview, offset: int) -> None:
            done = 0

            def attempt() -> None:
                """Fill the rest of the buffer.

                After a failure, only that rest is asked for again.
                """
                nonlocal body, done
                current, body = body, None
                if current is None:
                    request.close()
                    current = request.enter_context(closing(self._get(offset + done, end)))
                while done < len(buffer):
                    chunk = _next_chunk(current, len(buffer) - done)
                    buffer[done : done + len(chunk)] = chunk
                    done += len(chunk)
                body = current

            self._service.retrying(attempt, self._path)

        with ExitStack() as request:
            yield read_into

    def close(self) -> None:
        self._fetched.clear()

    def _held(self, offset: int, length: int) -> memoryview | None:
        for window in self._fetched:
            if window.offset <= offset and offset + length <= window.end:
                return window.buffer[offset - window.offset :][:length]
        return None

    def _fill(self, wanted: Iterable[_Wanted]) -> None:
        """Fetch ranges that are in order of their offsets. Near ones share a request."""
        requests: list[deque[_Wanted]] = []
        for one in (one for one in wanted if one.buffer):
            if one.end > self.status.size:
                raise cut_short(self.name, f"it ends before byte {one.end:,}")
            if (held := self._held(one.offset, len(one.buffer))) is not None:
                one.buffer[:] = held
            elif requests and _can_join(requests[-1], one):
                requests[-1].append(one)
            else:
                requests.append(deque([one]))
        self._service.at_once(self._fetch, requests)

    def _fetch(self, remaining: deque[_Wanted]) -> None:
        self._service.retrying(lambda: self._receive(remaining), self._path)

    def _receive(self, remaining: deque[_Wanted]) -> None:
        """Make one request. What arrives is taken off `remaining`, for the next attempt's sake."""
        at = remaining[0].offset
        with closing(self._get(at, remaining[-1].end)) as body:
            while remaining:
                offset, buffer = remaining[0]
                chunk = _next_chunk(body, offset - at or len(buffer))
                if at == offset:
                    buffer[: len(chunk)] = chunk
                    remaining[0] = _Wanted(offset + len(chunk), buffer[len(chunk) :])
                    if len(chunk) == len(buffer):
                        remaining.popleft()
                at += len(chunk)

    def _get(self, first: int, end: int) -> Any:
        """The body of a range. A service or a proxy may ignore the range or the version."""
        span, (size, version, _) = f"{first}-{end - 1}", self.status
        response = self._service.send(
            "get_object", Key=key_of(self._path), Range=f"bytes={span}", IfMatch=f'"{version}"'
        )
        is_whole = not response.get("ContentRange") and end - first == size
        error: StratckptError
        if version_of(response) != version:
            error = changed(self.name)
        elif not is_whole and not response.get("ContentRange", "").startswith(f"bytes {span}/"):
            error = StoreError("the service did not send the range asked for", where=self.name)
        else:
            return response["Body"]
        response["Body"].close()
        raise error


def read_whole(service: Service, path: PurePosixPath, limit: int) -> bytes | None:
    def attempt() -> bytes | None:
        response = service.send("get_object", Key=key_of(path))
        with closing(response["Body"]) as body:
            if (size := response.get("ContentLength")) is not None:
                return bytes(body.read()) if size <= limit else None
            data = bytes(body.read(limit + 1))
            return data if len(data) <= limit else None

    return service.retrying(attempt, path)


def _next_chunk(body: Any, most: int) -> bytes:
    chunk: bytes = body.read(min(most, _CHUNK_BYTES))
    if not chunk:
        raise IncompleteReadError(actual_bytes=0, expected_bytes=most)
    return chunk


def _can_join(request: deque[_Wanted], following: _Wanted) -> bool:
    gap, span = following.offset - request[-1].end, following.end - request[0].offset
    return 0 <= gap <= _JOINED_GAP_BYTES and span <= _JOINED_BYTES
