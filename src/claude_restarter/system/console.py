"""Our standard streams, the user's terminal and the user's time zone."""

import errno
import io
import os
import signal
import sys
import time
from datetime import tzinfo
from zoneinfo import ZoneInfo

# On Windows, a write to a pipe that has no reader fails with EINVAL.
BROKEN_PIPE_ERRNOS = (errno.EPIPE, errno.EINVAL) if sys.platform == "win32" else (errno.EPIPE,)


def get_local_zone() -> tzinfo | None:
    """Return the zone that $TZ names, which works with no system database; otherwise None, for the system's zone."""
    try:
        return ZoneInfo(os.environ["TZ"].removeprefix(":"))
    except KeyError, ValueError, OSError:
        if sys.platform != "win32":
            time.tzset()  # The system's zone may have changed.
        return None


def configure_standard_streams() -> None:
    """Make standard output and standard error accept any text, also when they are redirected on Windows."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8" if sys.platform == "win32" else None, errors="backslashreplace")


def discard_standard_output() -> None:
    """Redirect standard output to the null device."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def open_unbuffered(descriptor: int) -> io.RawIOBase:
    """Return a writer for `descriptor` that, unlike `os.write`, displays UTF-8 correctly in a Windows console."""
    return open(descriptor, "wb", 0, closefd=False)


def open_controlling_terminal() -> io.RawIOBase:
    """Open the user's terminal for writing, whatever the standard streams are redirected to."""
    if sys.platform == "win32":
        return open("CONOUT$", "wb", 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])  # Or the write can stop a background job.
    return open(os.open("/dev/tty", os.O_WRONLY | os.O_NOCTTY), "wb", 0)
