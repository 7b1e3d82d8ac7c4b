"""Forward the escape sequences that a private server would drop: notifications, progress, tab colours and the like.

A program that does not know of tmux writes them bare. `PassthroughRelay` reads a copy of the pane's output, and writes
each one to the pane again, in the wrapper that tmux passes to the terminal uninterpreted.
"""

import os
import select
import socket
import subprocess
import sys
import time
from contextlib import suppress

if sys.platform == "win32":
    raise ImportError

READ_INTERVAL_SECONDS = 2  # A spinner draws ten times a second, and each read wakes this process.
_CONNECT_TIMEOUT_SECONDS = 10
_IDLE_SECONDS = 0.003
_BUFFER_BYTES = 1 << 16
_ESC, _OSC, _APC, _BEL, _ST = b"\x1b", b"\x1b]", b"\x1b_", b"\x07", b"\x1b\\"
# Tab titles and colours, the directory, notifications, progress, the pointer, and iTerm2's sequences. Not an image,
# which tmux would draw over, nor a query, whose reply would arrive as keys.
_FORWARDED_PREFIXES = (b"1;", b"6;", b"7;", b"9;", b"22;", b"99;", b"777;", b"1337;", b"21337;")
_EXCLUDED_PREFIXES = (b"22;?", b"1337;Report", b"1337;File", b"1337;MultipartFile")
# pipe-pane writes to a command. This one sends us its standard input and exits, so no process stays in between.
_SEND_DESCRIPTOR_COMMAND = """exec "$CLAUDE_RESTARTER_PYTHON" -ESP -c 'import socket, sys
connection = socket.socket(socket.AF_UNIX); connection.connect(sys.argv[1]); socket.send_fds(connection, [b"."], [0])
' "$CLAUDE_RESTARTER_FOLDER/output\""""


def open_pane_pipe(program: str, socket_path: str, pane_id: str) -> int | None:
    """Return a non-blocking descriptor with a copy of a private pane's output, or None on any failure."""
    path = f"{os.path.dirname(socket_path)}/output"
    with suppress(OSError, IndexError, subprocess.SubprocessError), socket.socket(socket.AF_UNIX) as listener:
        with suppress(FileNotFoundError):
            os.unlink(path)
        listener.bind(path)
        try:
            listener.listen()
            listener.settimeout(_CONNECT_TIMEOUT_SECONDS)
            argv = [program, "-S", socket_path, "pipe-pane", "-t", pane_id, _SEND_DESCRIPTOR_COMMAND]
            subprocess.run(
                argv, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_CONNECT_TIMEOUT_SECONDS
            )
            with listener.accept()[0] as connection:
                descriptor = socket.recv_fds(connection, 1, 1)[1][0]
        finally:
            os.unlink(path)
        os.set_inheritable(descriptor, False)
        os.set_blocking(descriptor, False)
        return descriptor
    return None


class PassthroughRelay:
    """A `Dispatcher` that reads the result of `open_pane_pipe`, and writes to the pane's `tty`."""

    def __init__(self, descriptor: int | None, tty: str) -> None:
        self.descriptor, self._tty, self.paused_until = descriptor, tty, 0.0
        self._incomplete_sequence = self._title_sequence = self._pending_output = b""

    def handle_read(self) -> bool:
        """Forward the sequences in the available output. Return False: this never ends a poll."""
        assert self.descriptor is not None
        try:
            chunk = os.read(self.descriptor, _BUFFER_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            chunk = b""
        if not chunk:
            os.close(self.descriptor)
            self.descriptor = None
            return False
        pending_output = self._pending_output if len(self._pending_output) < _BUFFER_BYTES else b""
        self._pending_output = pending_output + self.extract_sequences(chunk)
        # Write only while the program is idle, so as not to split one of its own sequences.
        if self._pending_output and not select.select([self.descriptor], [], [], _IDLE_SECONDS)[0]:
            with suppress(OSError), open(os.open(self._tty, os.O_WRONLY | os.O_NOCTTY), "wb") as terminal:
                terminal.write(self._pending_output)
            self._pending_output = b""
        has_backlog = self._pending_output or len(chunk) == _BUFFER_BYTES
        self.paused_until = 0 if has_backlog else time.monotonic() + READ_INTERVAL_SECONDS
        return False

    def extract_sequences(self, chunk: bytes) -> bytes:
        """Return what to write back for `chunk`. The result does not depend on how the output is split."""
        output, result = self._incomplete_sequence + chunk, b""
        normalized = output.replace(_APC, _OSC)
        self._incomplete_sequence = _ESC * (output.endswith(_ESC) + output.endswith(2 * _ESC))
        start = normalized.find(_OSC)
        while start >= 0:
            is_wrapped = normalized.endswith(_ESC, 0, start)  # Its escapes are doubled, as in what we write.
            next_escape = normalized.find(_ESC, start + 2) % (len(normalized) + 1)
            string_end = next_escape + 2 if normalized.startswith(_ST, next_escape) else 0
            end = normalized.find(_BEL, start + 2, next_escape) + 1 or string_end
            if end and not is_wrapped:
                result += self._translate_sequence(output[start:end])
            elif not end and next_escape >= len(normalized) - 1 and len(normalized) - start < _BUFFER_BYTES:
                self._incomplete_sequence = output[start - is_wrapped :]
            start = normalized.find(_OSC, next_escape)
        return result

    def _translate_sequence(self, sequence: bytes) -> bytes:
        body = sequence[2:]
        if sequence.startswith(_APC):  # tmux takes this graphics query for a title, so the title is restored.
            return self._title_sequence
        if body.startswith((b"0;", b"2;")):
            self._title_sequence = sequence
        options = body.split(b";", 2)[1] if body.startswith(b"99;") else b""
        is_query = b"p=?" in options or b"p=alive" in options
        if not body.startswith(_FORWARDED_PREFIXES) or body.startswith(_EXCLUDED_PREFIXES) or is_query:
            return b""
        return b"\x1bPtmux;%s\x1b\\" % sequence.replace(_ESC, 2 * _ESC)
