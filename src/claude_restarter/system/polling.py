"""Named pipes between our processes, and waiting for descriptors, changed files and jumps of the wall clock."""

import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from claude_restarter.system.files import remove_file

MAX_TICK_SECONDS = 30  # A longer time between two reads of the clock means that this process was frozen.
MIN_JUMP_SECONDS = 2
CONTENT = attrgetter("st_mtime_ns", "st_ctime_ns", "st_size")
LAST_READ = attrgetter("st_atime_ns")  # A terminal is read for each key.

if sys.platform == "win32":
    import _winapi
    import msvcrt
    import threading
    from multiprocessing.connection import Client, Listener

    _MAX_POLL_INTERVAL_SECONDS = 0.25

    class PipeListener:
        """Makes the data written to `path` readable on `descriptor`. The file holds the name of a Windows pipe."""

        def __init__(self, path: Path) -> None:
            self.path, self._listener, self._is_open = path, Listener(family="AF_PIPE"), True
            path.write_text(str(self._listener.address), "ascii")
            self.descriptor, self._writer = os.pipe()
            threading.Thread(target=self._forward_data, daemon=True).start()

        def close(self) -> None:
            """Stop listening, and remove `path`."""
            with suppress(OSError):
                remove_file(self.path)
            self._is_open = False
            _send_data(str(self._listener.address), b"")
            os.close(self.descriptor)

        def _forward_data(self) -> None:
            with self._listener, open(self._writer, "wb", 0) as writer:
                while self._is_open:
                    with suppress(OSError, EOFError), self._listener.accept() as connection:
                        writer.write(connection.recv_bytes())

    def write_pipe(path: str | Path, data: bytes) -> bool:
        """Write `data` to the `PipeListener` at `path`. Return whether there is one."""
        with suppress(OSError):
            return _send_data(Path(path).read_text("ascii", "replace"), data)
        return False

    def wait_readable(descriptors: list[int], timeout_seconds: float) -> list[int]:
        """Return the readable `descriptors`. Windows cannot wait on a pipe, so this polls with a growing interval."""
        start = time.monotonic()
        while not (readable := list(filter(_is_readable, descriptors))):
            if (elapsed := time.monotonic() - start) >= timeout_seconds:
                break
            time.sleep(min(elapsed / 4 + 0.0005, _MAX_POLL_INTERVAL_SECONDS, timeout_seconds - elapsed))
        return readable

    def _send_data(address: str, data: bytes) -> bool:
        try:
            with Client(address, family="AF_PIPE") as connection:
                if data:
                    connection.send_bytes(data)
        except OSError, ValueError:
            return False
        return True

    def _is_readable(descriptor: int) -> bool:
        try:
            return _winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor))[0] != 0
        except OSError:  # End of file.
            return True

else:
    import select

    class PipeListener:
        """Makes the data written to the FIFO `path` readable on `descriptor`."""

        def __init__(self, path: Path) -> None:
            if not path.exists():
                os.mkfifo(path, 0o600)
            self.path, self.descriptor = path, os.open(path, os.O_RDWR)

        def close(self) -> None:
            """Stop listening, and remove `path`."""
            with suppress(OSError):
                remove_file(self.path)
            os.close(self.descriptor)

    def write_pipe(path: str | Path, data: bytes) -> bool:
        """Write `data` to the `PipeListener` at `path`. Return whether there is one. A full pipe drops short data."""
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return False
        try:
            os.set_blocking(descriptor, len(data) > select.PIPE_BUF)
            os.write(descriptor, data)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        finally:
            os.close(descriptor)
        return True

    def wait_readable(descriptors: list[int], timeout_seconds: float) -> list[int]:
        """Return the readable `descriptors` as soon as there is one, or none after `timeout_seconds`."""
        return select.select(descriptors, [], [], timeout_seconds)[0]


type FileSignature = object  # Compares unequal after the file has changed; None for a missing file.


class WatchedPath(Struct, frozen=True):
    """A file, and the attributes of it whose change counts: `CONTENT` or `LAST_READ`."""

    path: str | Path
    attributes: Callable[[os.stat_result], object] = CONTENT


class Dispatcher(Protocol):
    """Consumes a busy descriptor inside the poll, so that its data does not cause a pass of the whole loop."""

    descriptor: int | None  # None after end of file.
    paused_until: float  # The monotonic time before which `descriptor` is not polled.

    def handle_read(self) -> bool:
        """Read from `descriptor`. Return whether the poll should end."""


class PollSources(Struct, frozen=True):
    """What ends a poll. `deadline` is a Unix time."""

    paths: Sequence[WatchedPath] = ()
    descriptors: Sequence[int] = ()
    deadline: float = math.inf
    dispatcher: Dispatcher | None = None


def get_signature(path: str | Path, attributes: Callable[[os.stat_result], object] = CONTENT) -> FileSignature:
    """Return `attributes` of the file `path`, or None if it does not exist."""
    try:
        return attributes(os.stat(path))
    except OSError:
        return None


def wait_until(predicate: Callable[[], object], timeout_seconds: float, interval_seconds: float) -> None:
    """Call `predicate` every `interval_seconds` until it is true, or `timeout_seconds` have passed."""
    deadline = time.monotonic() + timeout_seconds
    while not predicate() and time.monotonic() < deadline:
        time.sleep(interval_seconds)


class Poller:
    """Remembers file signatures and clock readings between polls, so that no change is missed."""

    def __init__(self) -> None:
        self._signatures: dict[WatchedPath, FileSignature] = {}
        self._wall_time, self._monotonic_time, self._jump_seconds = time.time(), time.monotonic(), 0.0

    def wait_for_change(self, sources: PollSources, interval_seconds: float) -> set[WatchedPath]:
        """Block until one of `sources` is ready or the wall clock jumps. Return the paths that have changed.

        A path that the previous poll did not watch counts as changed. Monotonic timers stop during suspend, so the
        wall clock is read every `interval_seconds`, with the files.
        """
        previous = [self._signatures.get(each, ()) for each in sources.paths]
        paths = [(os.fspath(each.path), each.attributes) for each in sources.paths]
        while True:
            is_ready = self._wait_readable(sources, max(0, min(interval_seconds, sources.deadline - time.time())))
            current = [get_signature(*each) for each in paths]
            if is_ready or current != previous or self.has_clock_jumped() or time.time() >= sources.deadline:
                self._signatures = dict(zip(sources.paths, current, strict=True))
                return {each for each, old, new in zip(sources.paths, previous, current, strict=True) if old != new}

    def has_clock_jumped(self) -> bool:
        """Return whether `take_clock_jump` has a jump to report."""
        wall_time, monotonic_time = time.time(), time.monotonic()
        jump_seconds = wall_time - self._wall_time - min(monotonic_time - self._monotonic_time, MAX_TICK_SECONDS)
        self._wall_time, self._monotonic_time = wall_time, monotonic_time
        self._jump_seconds += jump_seconds if abs(jump_seconds) > MIN_JUMP_SECONDS else 0
        return self._jump_seconds != 0

    def take_clock_jump(self) -> float:
        """Return and reset the seconds that passed on the wall clock alone; negative if it was set back."""
        self.has_clock_jumped()
        jump_seconds, self._jump_seconds = self._jump_seconds, 0.0
        return jump_seconds

    @staticmethod
    def _wait_readable(sources: PollSources, timeout_seconds: float) -> bool:
        """Serve the dispatcher until it or a descriptor ends the poll. Return False after `timeout_seconds`."""
        now, dispatcher = time.monotonic(), sources.dispatcher
        deadline = now + timeout_seconds
        while dispatcher and dispatcher.descriptor is not None:
            if now < dispatcher.paused_until:
                readable = wait_readable([*sources.descriptors], min(deadline, dispatcher.paused_until) - now)
            else:
                readable = wait_readable([*sources.descriptors, dispatcher.descriptor], deadline - now)
            if readable and (readable != [dispatcher.descriptor] or dispatcher.handle_read()):
                return True
            if (now := time.monotonic()) >= deadline:
                return False
        return bool(wait_readable([*sources.descriptors], deadline - now))
