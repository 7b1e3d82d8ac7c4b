"""How commands start and reach a session's monitor: a lock, a pipe and the marker files. None needs free disk space.

`now` and `cancel` are followed by `@` and a token, which names the pipe for the reply.
"""

import json
import os
import sys
import time
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

import msgspec
from msgspec import Struct

from claude_restarter import paths
from claude_restarter.policy.observation import Request, ServiceState
from claude_restarter.policy.reasons import RequestResult
from claude_restarter.store import migrations, sessions
from claude_restarter.system import files, processes
from claude_restarter.system.files import Lock, try_lock
from claude_restarter.system.polling import (
    PipeListener,
    WatchedPath,
    get_signature,
    wait_readable,
    wait_until,
    write_pipe,
)

START_TIMEOUT_SECONDS = 10
REPLY_TIMEOUT_SECONDS = 15  # A monitor can be in two calls to tmux, of up to 5 s each.
RESTORE_SECONDS = 6  # Within this time, each monitor restores its files after the state directory was deleted.
MODULE_COMMAND = [sys.executable, "-EP", "-Xutf8", "-m"]
MONITOR_COMMAND = [*MODULE_COMMAND, "claude_restarter.launch.monitor"]
PROCESS_PATTERN = "claude[-_]restarter"  # Matches the command line of any monitor.
_TOKEN_PREFIX = "@"


class ControlCommand(StrEnum):
    """What the pipe carries beside a `Request`. Monitors of earlier releases read these values too."""

    RELOAD = "wake"  # A marker or the config file has changed.
    OBSERVE = "look"  # The queue or another instance has changed, or a turn has stopped.
    DISABLE = "disable"  # For when the marker could not be created.
    ENABLE = "enable"


class Reply(Struct, frozen=True, array_like=True):
    """A monitor's acknowledgement of a `Request`."""

    result: RequestResult
    is_saved: bool  # The session's record holds the result, so that a new monitor would act on it.
    blocking_reason: str  # Empty if nothing blocks the message.


class ControlChannel:
    """The lock and the pipe of one session. Holding it is the right to monitor that session."""

    def __init__(self, session_id: str, lock: Lock) -> None:
        self._lock = lock
        try:
            self.listener = PipeListener(Path(get_pipe_path(session_id)))
        except OSError:
            lock.release()
            raise

    def read_tokens(self) -> list[str]:
        """Return the whitespace-separated tokens that have arrived, without blocking."""
        descriptor = self.listener.descriptor
        return os.read(descriptor, 4096).decode(errors="replace").split() if wait_readable([descriptor], 0) else []

    def close(self) -> None:
        """Remove the pipe, and release the lock."""
        self.listener.close()
        self._lock.release()


class ControlReader:
    """Collects the requests for one session, and follows the `disabled` and `uninstalled` markers.

    Without a `channel`, or after the state directory was deleted, it opens one as soon as it can. `run` and `resume`
    need no installation, so an existing `uninstalled` marker counts only if it is newer than `recorded_at`.
    """

    def __init__(self, session_id: str, channel: ControlChannel | None, recorded_at: float | None) -> None:
        self.channel, self._session_id = channel, session_id
        self._disabled_marker, self._uninstalled_marker = paths.get_disabled_marker(), paths.get_uninstalled_marker()
        uninstalled_at = files.get_modification_time(self._uninstalled_marker)
        is_newer = uninstalled_at and recorded_at and uninstalled_at > recorded_at
        self._ignored_signature = None if is_newer else get_signature(self._uninstalled_marker)
        self._is_disabled_by_command = False
        self.requests: list[tuple[Request, str]] = []  # Each with the token for its reply, in order of arrival.
        self.service_state = self._read_service_state()

    def list_watched_paths(self) -> list[WatchedPath]:
        """Return the markers' directory, and the pipe, whose deletion has to be noticed."""
        pipe_paths = [self.channel.listener.path] if self.channel else []
        return [WatchedPath(path) for path in (self._disabled_marker.parent, *pipe_paths)]

    def read_commands(self) -> bool:
        """Update `requests` and `service_state`. Return whether there is a reason to observe the session."""
        tokens = self.channel.read_tokens() if self.channel else []
        for command, following in zip(tokens, [*tokens[1:], ""], strict=False):
            if command in Request:
                token = following.removeprefix(_TOKEN_PREFIX) if following.startswith(_TOKEN_PREFIX) else ""
                # A `now` whose command has reported a timeout must not be carried out later.
                if command == Request.CANCEL or not token or _write_reply_pipe(token, b""):
                    self.requests.append((Request(command), token))
            elif command in (ControlCommand.DISABLE, ControlCommand.ENABLE):
                self._is_disabled_by_command = command == ControlCommand.DISABLE
        previous_state, self.service_state = self.service_state, self._read_service_state()
        has_changed = self._restore_channel() or self.service_state is not previous_state
        return has_changed or ControlCommand.OBSERVE in tokens or bool(self.requests)

    def close_channel(self) -> None:
        """Give up the right to monitor the session."""
        if self.channel:
            self.channel.close()
        self.channel = None

    def _restore_channel(self) -> bool:
        if self.channel and os.path.exists(self.channel.listener.path):
            return False
        self.close_channel()
        with suppress(OSError):
            self.channel = open_channel(self._session_id)
        return self.channel is not None

    def _read_service_state(self) -> ServiceState:
        if get_signature(self._uninstalled_marker) not in (self._ignored_signature, None):
            return ServiceState.UNINSTALLED
        is_disabled = self._is_disabled_by_command or os.path.exists(self._disabled_marker)
        return ServiceState.DISABLED if is_disabled else ServiceState.ENABLED


def open_channel(session_id: str, timeout_seconds: float = 0) -> ControlChannel | None:
    """Return the channel of `session_id`, or None if another process still holds it after `timeout_seconds`."""
    paths.make_private_directory(paths.get_sessions_directory())
    lock = try_lock(get_lock_path(session_id), timeout_seconds)
    return ControlChannel(session_id, lock) if lock else None


def find_unused_id(preferred_id: str | None = None) -> str:
    """Return `preferred_id` or, if a record has that or it is None, a random session ID that no record has."""
    session_id = preferred_id or os.urandom(2).hex()
    while sessions.has_record(session_id) or migrations.has_legacy_record(session_id):
        session_id = os.urandom(2).hex()
    return session_id


def allocate_session(preferred_id: str | None = None) -> tuple[str, ControlChannel | None]:
    """Return an unused session ID and, unless the state directory is unwritable, its channel."""
    while True:
        session_id, preferred_id = find_unused_id(preferred_id), None
        try:
            if channel := open_channel(session_id):
                return session_id, channel
        except OSError:
            return session_id, None


def start_monitor(session_id: str, environment: dict[str, str] | None = None) -> None:
    """Start a monitor for `session_id` as an orphan, because Claude Code kills a hook with all its descendants."""
    processes.start_orphan([*MONITOR_COMMAND, session_id], environment)


def start_task_monitor(session_id: str, environment: dict[str, str]) -> int:
    """Start the monitor of a task, which passes `environment` on to its Claude Code. Return its pid."""
    return processes.start_detached([*MONITOR_COMMAND, session_id, "task"], environment).pid


def send_command(session_id: str, command: str) -> bool:
    """Send `command` to the monitor of `session_id`. Return whether there is one."""
    return write_pipe(get_pipe_path(session_id), f"{command}\n".encode())


def broadcast_command(command: ControlCommand) -> None:
    """Send `command` to every monitor."""
    for session_id in list_monitored_ids():
        send_command(session_id, command)


def has_monitor(session_id: str) -> bool:
    """Return whether a process reads the pipe of `session_id`."""
    return write_pipe(get_pipe_path(session_id), b"")


def wait_for_monitor(session_id: str) -> None:
    """Block until a monitor reads the pipe of `session_id`, or `START_TIMEOUT_SECONDS` pass."""
    wait_until(lambda: has_monitor(session_id), START_TIMEOUT_SECONDS, 0.005)


def list_monitored_ids() -> list[str]:
    """Return the IDs of the sessions that have a monitor."""
    names = files.list_names(paths.get_sessions_directory())
    return list(filter(has_monitor, (name.removesuffix(".pipe") for name in names if name.endswith(".pipe"))))


def get_lock_path(session_id: str) -> Path:
    """Return the lock file of `session_id`. Monitors of earlier releases lock the same file."""
    return paths.get_sessions_directory() / f"{session_id}.lock"


def send_request(session_id: str, request: Request) -> Reply | None:
    """Send `request` to the monitor of `session_id`. Return its reply, or None if it exits or times out without one."""
    token = os.urandom(8).hex()
    try:
        listener = PipeListener(_get_reply_path(token))
    except OSError:
        send_command(session_id, request)
        return None
    try:
        send_command(session_id, f"{request} {_TOKEN_PREFIX}{token}")
        return _wait_for_reply(session_id, listener.descriptor)
    finally:
        listener.close()


def send_reply(token: str, reply: Reply) -> None:
    """Send `reply` to the command that sent `token`."""
    _write_reply_pipe(token, msgspec.json.encode(reply))


def _wait_for_reply(session_id: str, descriptor: int) -> Reply | None:
    deadline, is_running = time.monotonic() + REPLY_TIMEOUT_SECONDS, True
    while is_running and time.monotonic() < deadline:
        is_running = has_monitor(session_id)  # Before the read: a monitor can reply and then exit.
        if wait_readable([descriptor], 0.25):
            with suppress(ValueError):
                return msgspec.convert(json.loads(os.read(descriptor, 4096)), Reply)
    return None


def _write_reply_pipe(token: str, data: bytes) -> bool:
    return token.isalnum() and write_pipe(_get_reply_path(token), data)


def _get_reply_path(token: str) -> Path:
    return paths.get_sessions_directory() / f"{token}.reply"


def get_pipe_path(session_id: str) -> str:
    """Return the control pipe of `session_id`. A monitor that was killed leaves it behind."""
    return f"{paths.get_state_directory()}/sessions/{session_id}.pipe"
