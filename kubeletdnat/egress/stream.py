"""An open call. The kernel moves its bytes, through a pipe, and only as fast as the reader takes them."""

import fcntl
import os
import socket
from asyncio import AbstractEventLoop
from collections.abc import Callable
from contextlib import suppress

_PIPE_BYTES = 1 << 18
_FLAGS = os.SPLICE_F_MOVE | os.SPLICE_F_NONBLOCK
# A reader that has stopped makes no event, so we look whether the caller is still there.
_LOOK_PERIOD = 5.0


class Pipes:
    """One serves all streams in turn. Only a stream that cannot pass its bytes on keeps one."""

    def __init__(self) -> None:
        self._spare: tuple[int, int] | None = None

    def take(self) -> tuple[int, int]:
        pipe, self._spare = self._spare, None
        if not pipe:
            pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            with suppress(PermissionError):  # past the user's quota, pipes are small
                fcntl.fcntl(pipe[1], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        return pipe

    def give_back(self, pipe: tuple[int, int], *, is_empty: bool) -> None:
        if is_empty and not self._spare:
            self._spare = pipe
        else:
            os.close(pipe[0])
            os.close(pipe[1])


class Stream:
    __slots__ = ("_directions", "_far", "_is_watched", "_near", "_on_close", "loop", "pipes")

    def __init__(
        self,
        loop: AbstractEventLoop,
        pipes: Pipes,
        near: socket.socket,
        far: socket.socket,
        on_close: Callable[[], None],
    ) -> None:
        """`near` is the caller's end."""
        self.loop, self.pipes, self._near, self._far, self._on_close = loop, pipes, near, far, on_close
        self._is_watched = False
        self._directions = [_Direction(self, near, far), _Direction(self, far, near)]

    def close(self) -> None:
        if self._directions:
            for direction in self._directions:
                direction.stop()
            self._directions = []
            self._near.close()
            self._far.close()
            self._on_close()

    def note_pause(self, source: socket.socket) -> None:
        """We no longer read from it, for now or for good."""
        has_caller_ended = source is self._near and self._directions[0].has_ended
        if all(each.has_ended for each in self._directions) or (has_caller_ended and self._has_caller_gone()):
            self.close()
        elif source is self._near and not self._is_watched:
            self._is_watched = True
            self.loop.call_later(_LOOK_PERIOD, self._look, self._directions[0].passed)

    def _look(self, passed: int) -> None:
        """What the caller wrote before it went is still passed on, for as long as the far end reads."""
        if self._directions and passed == self._directions[0].passed and self._has_caller_gone():
            self.close()
        elif self._directions:
            self.loop.call_later(_LOOK_PERIOD, self._look, self._directions[0].passed)

    def _has_caller_gone(self) -> bool:
        try:
            self._near.send(b"")
        except OSError:
            return True
        return False


class _Direction:
    __slots__ = ("_held", "_pipe", "_sink", "_source", "_stream", "has_ended", "passed")

    def __init__(self, stream: Stream, source: socket.socket, sink: socket.socket) -> None:
        self._stream, self._source, self._sink = stream, source, sink
        self._pipe: tuple[int, int] | None = None
        self._held = self.passed = 0  # bytes
        self.has_ended = False
        stream.loop.add_reader(source.fileno(), self._pull)

    def stop(self) -> None:
        if self._pipe:
            self._stream.loop.remove_writer(self._sink.fileno())
            self._release(self._pipe)
        elif not self.has_ended:
            self._stream.loop.remove_reader(self._source.fileno())

    def _pull(self) -> None:
        stream, source = self._stream, self._source.fileno()
        try:
            pipe = stream.pipes.take()
        except OSError:
            return stream.close()
        try:
            self._held = os.splice(source, pipe[1], _PIPE_BYTES, flags=_FLAGS)
            if not self._held:
                self._sink.shutdown(socket.SHUT_WR)
            elif self._flush(pipe):
                return self._release(pipe)
        except BlockingIOError:
            return self._release(pipe)
        except OSError:
            self._release(pipe)
            return stream.close()
        stream.loop.remove_reader(source)
        if self._held:
            self._pipe = pipe
            stream.loop.add_writer(self._sink.fileno(), self._push, pipe)
        else:
            self.has_ended = True
            self._release(pipe)
        return stream.note_pause(self._source)

    def _push(self, pipe: tuple[int, int]) -> None:
        try:
            if self._flush(pipe):
                self.stop()
                self._stream.loop.add_reader(self._source.fileno(), self._pull)
        except OSError:
            self._stream.close()

    def _flush(self, pipe: tuple[int, int]) -> bool:
        """Returns whether the sink has taken all."""
        try:
            moved = os.splice(pipe[0], self._sink.fileno(), self._held, flags=_FLAGS)
        except BlockingIOError:
            return False
        self._held, self.passed = self._held - moved, self.passed + moved
        return not self._held

    def _release(self, pipe: tuple[int, int]) -> None:
        self._stream.pipes.give_back(pipe, is_empty=not self._held)
        self._pipe, self._held = None, 0
