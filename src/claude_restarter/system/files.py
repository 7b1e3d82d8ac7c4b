"""Lock, read and write files so that a crash, a full disk or a concurrent writer loses nothing."""

import errno
import json
import os
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from claude_restarter.errors import RestarterError

LOCK_TIMEOUT_SECONDS = 10
MAX_JSON_BYTES = 1 << 20
MAX_LINE_BYTES = 1 << 20
_SHARING_RETRY_COUNT = 40 if sys.platform == "win32" else 0


class Lock:
    """An acquired lock on the file `path`, which exists only while the lock is held or after a crash."""

    def __init__(self, path: Path, timeout_seconds: float = LOCK_TIMEOUT_SECONDS) -> None:
        """Acquire the lock. Raise `LockTimeoutError` if another process still holds it after `timeout_seconds`."""
        self._path, self._lock = path, FileLock(path, mode=0o600, thread_local=False, poll_interval=0.01)
        try:
            self._lock.acquire(timeout_seconds)
        except Timeout as error:
            raise LockTimeoutError(
                errno.ETIMEDOUT, f"its lock was held for over {timeout_seconds:g} s", str(path)
            ) from error
        self._status = path.stat()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        """Remove the file, unless it was deleted and another process has created it again, and release the lock."""
        with suppress(OSError):
            if os.path.samestat(self._status, self._path.stat()):
                self._path.unlink()
        self._lock.release()


class LockTimeoutError(TimeoutError):
    """Another process holds the lock."""


def try_lock(path: Path, timeout_seconds: float = 0) -> Lock | None:
    """Return the lock on `path`, or None if another process still holds it after `timeout_seconds`."""
    with suppress(LockTimeoutError):
        return Lock(path, timeout_seconds)
    return None


def is_locked(path: Path) -> bool:
    """Return whether another process holds the lock on `path`."""
    try:
        if path.exists():
            Lock(path, 0).release()
    except OSError:
        return True
    return False


class IncrementalReader[Summary]:
    """Reduces the lines of an append-only file to a summary, reading each once.

    Lines over `MAX_LINE_BYTES` are skipped. A rewritten file is read again, from at most `max_bytes` before its end.
    """

    def __init__(self, path: Path, initial_summary: Summary, max_bytes: int | None = None) -> None:
        self.path, self._initial_summary, self._max_bytes = path, initial_summary, max_bytes
        self._summary = initial_summary
        self._offset = self._inode = 0
        self._last_bytes = b""
        self._is_skipping_line = False

    def read_summary(self, apply_line: Callable[[Summary, bytes], Summary]) -> Summary:
        """Return the summary after `apply_line` has been called for each new complete line."""
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            file.seek(self._offset - len(self._last_bytes))
            is_rewritten = status.st_ino != self._inode or file.read(len(self._last_bytes)) != self._last_bytes
            min_offset = max(0, status.st_size - self._max_bytes) if self._max_bytes else 0
            if is_rewritten or self._offset < min_offset:
                self._summary, self._inode, self._last_bytes = self._initial_summary, status.st_ino, b""
                self._offset, self._is_skipping_line = min_offset, min_offset > 0
            file.seek(self._offset)
            while self._offset < status.st_size:
                line = file.readline(MAX_LINE_BYTES)
                is_complete = line.endswith(b"\n")
                if not is_complete and len(line) < MAX_LINE_BYTES:
                    break  # It is still being written.
                if is_complete and not self._is_skipping_line:
                    self._summary = apply_line(self._summary, line)
                self._offset += len(line)
                self._last_bytes, self._is_skipping_line = line[-64:], not is_complete
        return self._summary


def list_names(directory: Path) -> list[str]:
    """Return the names in `directory`; none if it cannot be read."""
    with suppress(OSError):
        return os.listdir(directory)
    return []


def get_modification_time(path: str | Path) -> float | None:
    """Return the Unix time of the last write to `path`, or None if it does not exist."""
    with suppress(OSError):
        return os.stat(path).st_mtime
    return None


def is_older_than(path: str | Path, seconds: float) -> bool:
    """Return whether `path` exists, and was last written more than `seconds` ago."""
    return (modified_at := get_modification_time(path)) is not None and modified_at < time.time() - seconds


def read_file(path: Path, max_bytes: int = -1) -> bytes | None:
    """Return up to `max_bytes` of the regular file `path`, or None if it does not exist."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise RestarterError(f"could not read {path}: it is not a regular file")
        with _retry_sharing_violation(lambda: path.open("rb")) as file:
            return file.read(max_bytes)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise RestarterError(f"could not read {path}: {error.strerror}") from error


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`; an empty one if the file is missing or empty."""
    return _parse_json_object(read_file(path, MAX_JSON_BYTES + 1) or b"", path)


def remove_file(path: Path) -> None:
    """Remove `path` if it exists."""
    _retry_sharing_violation(lambda: path.unlink(missing_ok=True))


def edit_file(path: Path, transform: Callable[[bytes | None], bytes | None], max_bytes: int = -1) -> bool:
    """Replace the content of `path`, or of its symlink's target, with the result of `transform`, under a lock.

    None stands for a missing file. Return whether the content changed.
    """
    target = Path(os.path.realpath(path))
    if transform(content := read_file(target, max_bytes)) == content:
        return False
    try:
        target.parent.mkdir(0o700, parents=True, exist_ok=True)
        with Lock(target.with_name(f".{target.name}.claude-restarter-lock")):
            content = read_file(target, max_bytes)
            # A rename needs only the directory's permission, so the file's own is checked here.
            if content is not None and not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
                raise RestarterError(f"could not write {path}: it is read-only")
            if (new_content := transform(content)) is None:
                remove_file(target)
            elif content is not None and target.stat().st_nlink > 1:
                _overwrite_file(target, content, new_content)
            else:
                write_atomically(target, new_content)
    except OSError as error:
        raise RestarterError(f"could not write {path}: {error.strerror}") from error
    return True


def set_json_key(path: Path, key: str, value: object) -> bool:
    """Set `key` in the JSON object in `path`, or remove it if `value` is None. Return whether the file changed."""

    def transform(data: bytes | None) -> bytes | None:
        content = _parse_json_object(data or b"", path)
        if content.get(key) == value and (value is not None or key not in content):
            return data
        content[key] = value
        if value is None:
            del content[key]
        return f"{json.dumps(content, indent=2, ensure_ascii=False)}\n".encode(errors="backslashreplace")

    return edit_file(path, transform, MAX_JSON_BYTES + 1)


def write_atomically(path: Path, data: bytes) -> None:
    """Replace `path` by a rename, keeping its owner and mode. A new file has mode 0600. The caller holds a lock."""
    temporary_path = path.with_name(f".{path.name}.claude-restarter-new")
    try:
        temporary_path.unlink(missing_ok=True)
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            with suppress(FileNotFoundError, PermissionError):
                _copy_permissions(path.stat(), file.fileno())
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        _retry_sharing_violation(lambda: temporary_path.replace(path))
    except OSError:
        with suppress(OSError):
            temporary_path.unlink()
        raise


def _overwrite_file(path: Path, old_data: bytes, data: bytes) -> None:
    """Write `data` in place, because a rename would break a hard link. After a failure, a backup has `old_data`."""
    backup_path = path.with_name(f"{path.name}.claude-restarter-backup")
    if read_file(backup_path) not in (None, old_data):
        problem = f"an earlier write failed; restore the file from {backup_path} if necessary, and delete that backup"
        raise RestarterError(f"could not write {path}: {problem}")
    write_atomically(backup_path, old_data)
    try:
        with path.open("r+b") as file:
            file.write(data)
            file.truncate()
            os.fsync(file.fileno())
    except OSError as error:
        raise RestarterError(f"could not write {path}: {error.strerror}; its backup is {backup_path}") from error
    remove_file(backup_path)


def _copy_permissions(source: os.stat_result, descriptor: int) -> None:
    if sys.platform != "win32":  # There they are inherited from the directory.
        os.fchmod(descriptor, stat.S_IMODE(source.st_mode))
        os.fchown(descriptor, source.st_uid, source.st_gid)


def _retry_sharing_violation[Result](operation: Callable[[], Result]) -> Result:
    """Retry `operation`: Windows refuses to replace or remove an open file, and to open one that is being replaced."""
    for _ in range(_SHARING_RETRY_COUNT):
        with suppress(PermissionError):
            return operation()
        time.sleep(0.025)
    return operation()


def _parse_json_object(data: bytes, path: Path) -> dict[str, Any]:
    if len(data) > MAX_JSON_BYTES:
        raise RestarterError(f"could not read {path}: it is larger than 1 MB")
    try:
        content = json.loads(data)
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            return {}
        raise RestarterError(f"could not read {path}: {_describe_syntax_error(error)}") from error
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise RestarterError(f"could not read {path}: line {line_number} is not UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise RestarterError(f"could not read {path}: a value in it is too large") from error
    if not isinstance(content, dict):
        raise RestarterError(f"could not read {path}: line 1 must open a JSON object")
    return content


def _describe_syntax_error(error: json.JSONDecodeError) -> str:
    if error.doc.startswith(("//", "/*", "#"), error.pos):
        return f"line {error.lineno} has a comment, which JSON does not allow"
    if "trailing comma" in error.msg:
        return f"line {error.lineno} has a trailing comma, which JSON does not allow"
    return f"line {error.lineno}, column {error.colno}: {error.msg.removesuffix(' at')}"
