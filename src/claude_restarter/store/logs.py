"""One log file for each session, limited in size and deleted after `RETENTION_SECONDS`."""

import os
import re
import time
from collections.abc import Container
from contextlib import suppress
from datetime import datetime

from claude_restarter import paths
from claude_restarter.formatting import DAY_SECONDS, escape_unprintable, format_iso_time
from claude_restarter.system import files

MAX_LOG_BYTES = 128 << 10  # A larger log is rotated, and one rotated log is kept.
RETENTION_SECONDS = 30 * DAY_SECONDS
_QUOTED_BANNER = re.compile(r'^(\S+ \w+ [\w -]+): ".*"$')  # Release 1.0 logged banners, and one can hold a key.


def append_line(session_id: str, text: str) -> None:
    """Append `text` to the log of `session_id`. A failure is ignored, so that it never stops the work."""
    line = f"{format_iso_time(time.time(), None)} {session_id} {escape_unprintable(text)}\n".encode()
    with suppress(OSError):
        path = paths.make_private_directory(paths.get_log_directory()) / f"{session_id}.log"
        with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
            file.write(line)
            size = file.tell()
        if size > MAX_LOG_BYTES:  # Windows cannot rename an open file.
            path.replace(f"{path}.1")


def prune_logs(excluded_ids: Container[str]) -> None:
    """Delete the expired logs, except those of the sessions `excluded_ids`."""
    expired_at = time.time() - RETENTION_SECONDS
    for name, status in _stat_logs(excluded_ids).items():
        if status.st_mtime < expired_at:
            with suppress(OSError):
                (paths.get_log_directory() / name).unlink()


def read_last_lines(line_count: int, excluded_ids: Container[str]) -> list[str]:
    """Return the last `line_count` lines of all logs in time order, except those of the sessions `excluded_ids`."""
    logs = sorted(_stat_logs(excluded_ids).items(), key=lambda log: log[1].st_mtime)
    names = [name for name, _ in logs if name.endswith(".log")][-line_count:]
    lines = [line for name in names for line in read_session_lines(name.removesuffix(".log"), line_count)]
    return sorted(lines, key=_parse_timestamp)[-line_count:]


def read_session_lines(session_id: str, line_count: int) -> list[str]:
    """Return the last `line_count` lines of the log of `session_id`."""
    with suppress(OSError):
        size = (paths.get_log_directory() / f"{session_id}.log").stat().st_size
        offset = max(0, size - 1024 * line_count)
        return _read_lines(f"{session_id}.log", offset, size)[offset > 0 :][-line_count:]
    return []


def split_line(line: str) -> tuple[float, str, str]:
    """Return the Unix time of `line`, its session's ID and its text. A malformed line is all text, with time 0."""
    if (at := _parse_timestamp(line)) and len(fields := line.split(" ", 2)) == 3:
        return at, fields[1], fields[2]
    return 0, "", line


class LogFollower:
    """Reads what is appended to any log after its creation, across rotations."""

    def __init__(self) -> None:
        self._sizes = {status.st_ino: status.st_size for status in _stat_logs().values()}

    def read_new_lines(self) -> list[str]:
        """Return the lines that were appended since the last call, in time order."""
        logs, lines = _stat_logs(), []
        for name, status in logs.items():
            if (offset := self._sizes.get(status.st_ino, 0)) != status.st_size:
                lines += _read_lines(name, offset if offset < status.st_size else 0, status.st_size)
        self._sizes = {status.st_ino: status.st_size for status in logs.values()}
        return sorted(lines, key=_parse_timestamp)


def _stat_logs(excluded_ids: Container[str] = ()) -> dict[str, os.stat_result]:
    directory, statuses = paths.get_log_directory(), {}
    for name in files.list_names(directory):
        if name.partition(".")[0] not in excluded_ids and name.endswith((".log", ".log.1")):
            with suppress(OSError):
                statuses[name] = os.stat(f"{directory}/{name}")
    return statuses


def _parse_timestamp(line: str) -> float:
    """Return the Unix time of `line`. Its text would sort wrongly when the UTC offset changes."""
    with suppress(ValueError):
        return datetime.fromisoformat(line.partition(" ")[0]).timestamp()
    return 0


def _read_lines(name: str, start_offset: int, end_offset: int) -> list[str]:
    try:
        with (paths.get_log_directory() / name).open("rb") as file:
            file.seek(start_offset)
            lines = file.read(end_offset - start_offset).decode(errors="replace").splitlines()
    except OSError:
        return []
    return [_QUOTED_BANNER.sub(r"\1", line) for line in lines]
