"""The standard streams of a headless session, joined across its attempts into what one attempt would have printed."""

import os
import select
import sys
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import IO, override

from claude_restarter.backends.headless.child import start_writer_thread
from claude_restarter.claude import output
from claude_restarter.claude.budget import BudgetLimits
from claude_restarter.claude.summary import JsonObject
from claude_restarter.formatting import DAY_SECONDS, escape_unprintable, format_iso_time
from claude_restarter.system import console
from claude_restarter.system.polling import wait_readable

CHUNK_BYTES = 1 << 18
MAX_MEMORY_BYTES = 1 << 20


class Spool:
    """An append-only buffer that overflows into an unnamed file. On a full disk it stays in memory."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._file_size = 0
        self._buffer = bytearray()

    def append(self, data: bytes) -> None:
        """Add `data` at the end."""
        self._buffer += data
        if len(self._buffer) > MAX_MEMORY_BYTES:
            with suppress(OSError):
                self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                self._file.seek(self._file_size)
                written_count = self._file.write(self._buffer)
                self._file_size += written_count
                del self._buffer[:written_count]

    def read(self, offset: int, size: int = CHUNK_BYTES) -> bytes:
        """Return up to `size` bytes from `offset`."""
        if self._file and offset < self._file_size:
            self._file.seek(offset)
            return self._file.read(size)
        start = offset - self._file_size
        return bytes(self._buffer[start : start + size])

    def read_chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """Yield the bytes from offset `start` to `end`."""
        while chunk := self.read(start, CHUNK_BYTES if end is None else min(CHUNK_BYTES, end - start)):
            yield chunk
            start += len(chunk)


class OutputWriter:
    """Our standard output. `is_closed` is set once its reader has gone."""

    def __init__(self) -> None:
        self.is_closed = self._is_writing = False

    def write(self, data: bytes) -> None:
        """Write all of `data`, also if the descriptor is non-blocking."""
        remaining, self._is_writing = memoryview(data), True
        while remaining and not self.is_closed:
            try:
                with console.open_unbuffered(1) as output:
                    written_count = output.write(remaining)
            except OSError as error:
                if error.errno not in console.BROKEN_PIPE_ERRNOS:
                    raise
                self.is_closed = True
                break
            if written_count is None:
                select.select([], [1], [])
            remaining = remaining[written_count:]
        self._is_writing = False

    def write_chunks(self, chunks: Iterable[bytes]) -> None:
        """Write each of `chunks`."""
        for chunk in chunks:
            self.write(chunk)

    def abort_write(self) -> None:
        """Unblock a write from a signal handler, so that a stalled reader cannot keep this process alive."""
        if self._is_writing:
            console.discard_standard_output()


class InputReplay:
    """Forwards standard input as it arrives, and gives each later attempt the same bytes."""

    def __init__(self) -> None:
        self._spool, self._is_at_end = Spool(), False
        self._spool_lock, self._stdin_lock = threading.Lock(), threading.Lock()

    def connect_pipe(self, descriptor: int) -> None:
        """Write all of standard input to `descriptor`, in the background."""
        start_writer_thread(self._read_chunks(), descriptor)

    def _read_chunks(self) -> Iterator[bytes]:
        offset = 0
        while chunk := self._read_spool(offset) or self._read_stdin(offset):
            yield chunk
            offset += len(chunk)

    def _read_spool(self, offset: int) -> bytes:
        with self._spool_lock:
            return self._spool.read(offset)

    def _read_stdin(self, offset: int) -> bytes:
        """The thread of an attempt that has ended may still be waiting for these very bytes."""
        with self._stdin_lock:
            if not (self._is_at_end or self._read_spool(offset)):
                while not wait_readable([0], DAY_SECONDS):  # Another process may have made it non-blocking.
                    pass
                chunk = os.read(0, CHUNK_BYTES)
                with self._spool_lock:
                    self._spool.append(chunk)
                self._is_at_end = not chunk
        return self._read_spool(offset)


class StatusPrinter:
    """A headless session's own messages, which go to standard error and never to standard output."""

    def __init__(self, show_countdown: bool = True, is_verbose: bool = False) -> None:
        self.is_live = show_countdown and os.isatty(2) and os.environ.get("TERM") != "dumb"
        self.is_verbose = is_verbose
        self._countdown_length, self._has_announced = 0, False

    def print_line(self, text: str) -> None:
        """Print `text`, with a timestamp unless a countdown is shown."""
        timestamp = "" if self.is_live else f"{format_iso_time(time.time(), None)} "
        self.draw_countdown("")
        _write_stderr(f"{timestamp}claude-restarter: {escape_unprintable(text)}\n")

    def announce_wait(self, summary: str, session_id: str) -> None:
        """If standard error is redirected, print `summary` once on the terminal, or the wait would look like a hang."""
        if self._has_announced or os.isatty(2):
            return
        self._has_announced = True
        line = (
            f"claude-restarter: waiting: {escape_unprintable(summary)} · to stop: claude-restarter cancel {session_id}"
        )
        with suppress(OSError), console.open_controlling_terminal() as terminal:
            terminal.write(os.fsencode(f"{line}\r\n"))

    def draw_countdown(self, text: str) -> None:
        """Redraw the countdown's line, or erase it if `text` is empty."""
        if self.is_live and (text or self._countdown_length):
            with suppress(OSError):
                text = text[: (os.get_terminal_size(2).columns or 80) - 1]
                _write_stderr(f"\r{text.ljust(self._countdown_length)}\r")  # An old Windows console cannot erase.
            self._countdown_length = len(text)


def _write_stderr(text: str) -> None:
    with suppress(OSError), console.open_unbuffered(2) as stream:
        stream.write(text.encode(sys.getfilesystemencoding(), "backslashreplace"))


class OutputRelay(ABC):
    """Reads one attempt's output, and passes on what a stop could not invalidate."""

    filter: output.OutputFilter
    is_streaming = False

    def __init__(self, writer: OutputWriter) -> None:
        self._writer, self._spool = writer, Spool()
        self._accept_output: Callable[[bytes], None] = self._spool.append

    @property
    def has_delivered_result(self) -> bool:
        """Whether the reader has received a result, and so must not get another."""
        return False

    @property
    def is_withholding_answer(self) -> bool:
        """Whether a reader of the stream is being kept from a successful result."""
        return False

    def read_chunk(self, descriptor: int) -> bool:
        """Process the output that is ready on `descriptor`. Return False at its end, or once our reader has gone."""
        chunk = os.read(descriptor, CHUNK_BYTES)
        self._accept_output(self.filter.feed(chunk) if chunk else self.filter.finish())
        return bool(chunk) and not self._writer.is_closed

    def flush_withheld(self) -> None:
        """Write everything that has been withheld so far."""
        self._writer.write_chunks(self._spool.read_chunks())
        self._writer.write(self.filter.withheld)

    def end_turn(self) -> None:  # noqa: B027
        """Prepare for another turn. A format that promises one result gives the last turn's."""

    def finish_output(self, result: JsonObject | None = None) -> None:
        """Write what was withheld from the last attempt, with `result` in place of its own."""
        if result is None:
            self.flush_withheld()
        else:
            self._write_result(result)

    @abstractmethod
    def list_results(self) -> list[JsonObject]:
        """Return the results that the attempt reported."""

    @abstractmethod
    def create_successor(self) -> OutputRelay:
        """Return the relay for the attempt that continues from this one's stop."""

    @abstractmethod
    def _write_result(self, result: JsonObject) -> None: ...


class TextRelay(OutputRelay):
    """The relay for `--output-format text`."""

    def __init__(self, writer: OutputWriter, limits: BudgetLimits) -> None:
        super().__init__(writer)
        self.filter, self._limits = output.TextFilter(), limits

    @override
    def list_results(self) -> list[JsonObject]:
        result = self._limits.parse_result(self.filter.banner or "")
        return [result] if result else []

    @override
    def end_turn(self) -> None:
        self.flush_withheld()
        self.filter, self._spool = output.TextFilter(), Spool()

    @override
    def create_successor(self) -> OutputRelay:
        return TextRelay(self._writer, self._limits)

    def _write_result(self, result: JsonObject) -> None:
        self._writer.write(self._limits.format_result(result).encode(errors="replace"))


class JsonRelay(OutputRelay):
    """The relay for `--output-format json`: one result or, with `--verbose`, a list of events that ends in it.

    `earlier_events` holds the events of the previous attempts, each followed by a comma.
    """

    def __init__(self, writer: OutputWriter, is_verbose: bool = False, earlier_events: Spool | None = None) -> None:
        super().__init__(writer)
        self.filter, self._is_verbose, self._earlier_events = output.JsonFilter(), is_verbose, earlier_events

    @override
    def list_results(self) -> list[JsonObject]:
        return self._results

    @override
    def create_successor(self) -> OutputRelay:
        earlier_events = self._earlier_events or Spool()
        for chunk in self._read_messages(with_stop=False):
            earlier_events.append(chunk)
        return JsonRelay(self._writer, self._is_verbose, earlier_events)

    def _write_result(self, result: JsonObject) -> None:
        first_span = next(output.find_event_spans(self._spool.read_chunks()), None)
        prefix = self._spool.read(0, first_span[0]) if first_span else b"[" if self._is_verbose else b""
        self._writer.write(prefix)
        if is_list := prefix.rstrip().endswith(b"["):
            self._writer.write_chunks(self._earlier_events.read_chunks() if self._earlier_events else [])
            self._writer.write_chunks(self._read_messages(with_stop=True))
        self._writer.write(output.encode_event(result) + (b"]\n" if is_list else b"\n"))

    @cached_property
    def _results(self) -> list[JsonObject]:
        return [event for event, _ in self._read_events() if output.is_result(event)]

    def _read_messages(self, with_stop: bool) -> Iterator[bytes]:
        should_skip_init = self._earlier_events is not None
        for event, span in self._read_events():
            if should_skip_init and output.is_init(event):
                should_skip_init = False
            elif output.is_message(event, with_stop):
                yield from self._spool.read_chunks(*span)
                yield b","

    def _read_events(self) -> Iterator[tuple[JsonObject, tuple[int, int]]]:
        """Yield each event with its offsets in the spool. One that is too long to matter is left unparsed."""
        for start, end in output.find_event_spans(self._spool.read_chunks()):
            max_bytes = output.MAX_RESULT_BYTES if output.may_be_result(self._spool.read(start, 4096)) else CHUNK_BYTES
            event = output.parse_event(b"".join(self._spool.read_chunks(start, end))) if end - start < max_bytes else {}
            yield event, (start, end)


class JsonAsTextRelay(JsonRelay):
    """Reads JSON, and prints what the text format would have."""

    def __init__(self, writer: OutputWriter, limits: BudgetLimits) -> None:
        super().__init__(writer)
        self._limits = limits

    @override
    def finish_output(self, result: JsonObject | None = None) -> None:
        super().finish_output(result or next(reversed(self.list_results()), None))

    @override
    def create_successor(self) -> OutputRelay:
        return JsonAsTextRelay(self._writer, self._limits)

    def _write_result(self, result: JsonObject) -> None:
        TextRelay(self._writer, self._limits).finish_output(result)


class StreamRelay(OutputRelay):
    """The relay for `--output-format stream-json`, which passes each event on at once."""

    filter: output.StreamFilter
    is_streaming = True

    def __init__(self, writer: OutputWriter, is_aggregated: bool, is_resumed: bool = False) -> None:
        super().__init__(writer)
        self.filter = output.StreamFilter(is_resumed=is_resumed, is_aggregated=is_aggregated)
        self._accept_output = writer.write

    @property
    @override
    def has_delivered_result(self) -> bool:
        return not (self.filter.holds_result or self.filter.is_aggregated)

    @property
    @override
    def is_withholding_answer(self) -> bool:
        return self.filter.holds_result and not self.filter.is_error

    @override
    def flush_withheld(self) -> None:
        self._writer.write(self.filter.release_withheld())

    @override
    def list_results(self) -> list[JsonObject]:
        return self.filter.results

    @override
    def create_successor(self) -> OutputRelay:
        self._writer.write(self.filter.get_withheld_events(with_stop=False))
        return StreamRelay(self._writer, is_aggregated=True, is_resumed=True)

    def _write_result(self, result: JsonObject) -> None:
        self._writer.write(self.filter.get_withheld_events(with_stop=True) + output.encode_event(result) + b"\n")
