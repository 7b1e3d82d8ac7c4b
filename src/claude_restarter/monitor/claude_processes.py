"""The session files in which each running Claude Code describes itself."""

import os
import re
import sys
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec import Struct

from claude_restarter import paths
from claude_restarter.errors import RestarterError
from claude_restarter.system import files, processes

CONVERSATION_ID = re.compile(r"\w[\w-]{0,99}", re.ASCII)
_SESSION_FILE_NAME = re.compile(r"[0-9]{1,9}\.json")  # The other files in that directory are keys, and stay unread.
_START_TIMEOUT_SECONDS = 5


class ClaudeProcess(Struct, frozen=True, kw_only=True):
    """The content of a session file. A crash leaves the file behind, so the process may be gone."""

    pid: int  # In our PID namespace.
    conversation_id: str
    cwd: str | None
    name: str | None  # Only a name that the user chose.
    started_at: float
    status: str | None
    status_at: float
    has_permission_prompt: bool
    entrypoint: str | None
    version: str | None
    start_ticks: str | None
    is_in_tmux: bool
    job_id: str | None  # The background job that this process is.
    parked_job_id: str | None  # The background job to which ← moved its conversation.
    is_detached: bool  # A background job that no terminal shows.
    identity: str | None  # Its own pid and `start_ticks`: unlike `pid`, the same in every PID namespace.


def get_session_file(claude_directory: Path, pid: int) -> Path:
    """Return the session file of process `pid`, which is named after its pid in its own PID namespace."""
    return claude_directory / "sessions" / f"{processes.get_innermost_pid(pid)}.json"


def read_process(claude_directory: Path, pid: int) -> ClaudeProcess | None:
    """Return the session file of process `pid`, unless a crash or another sandbox has left that file."""
    process = _read_session_file(get_session_file(claude_directory, pid), pid)
    return process if process and _compare_start_ticks(process) is not False else None


def list_processes(claude_directory: Path) -> list[ClaudeProcess]:
    """Return all session files, whether their processes still run or not."""
    directory = claude_directory / "sessions"
    names = filter(_SESSION_FILE_NAME.fullmatch, files.list_names(directory))
    return [process for name in names if (process := _read_session_file(directory / name, None))]


def list_open_processes(claude_directory: Path) -> list[ClaudeProcess]:
    """Return the running processes that have their conversation open."""
    return [process for process in list_processes(claude_directory) if not process.parked_job_id and is_alive(process)]


def wait_for_parent_process() -> ClaudeProcess | None:
    """Return the Claude Code whose mod started this process, once it has a session file; None after a timeout."""
    # On Windows, a virtual environment's python.exe is a launcher between the two.
    parent_pids = processes.list_ancestors(os.getpid())[: 2 if sys.platform == "win32" else 1]
    claude_directory, deadline = paths.get_current_claude_directory(), time.monotonic() + _START_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if process := next(filter(None, (read_process(claude_directory, pid) for pid in parent_pids)), None):
            return process
        time.sleep(0.1)
    return None


def find_job_id(claude_directory: Path, conversation_id: str | None, since: float) -> str | None:
    """Return the background job to which ← has moved `conversation_id` after the Unix time `since`, unless stopped."""
    for job_id in files.list_names(claude_directory / "jobs") if conversation_id else ():
        with suppress(RestarterError, LookupError, TypeError, ValueError):
            job = files.read_json_object(paths.get_job_file(claude_directory, job_id))
            is_moved = conversation_id in (job["movedFromSessionId"], job["sessionId"]) and job["state"] != "stopped"
            if is_moved and datetime.fromisoformat(job["createdAt"]).timestamp() > since:
                return job_id
    return None


def is_alive(process: ClaudeProcess) -> bool:
    """Return whether `process` is running, as opposed to another process that has reused its pid."""
    has_same_start = _compare_start_ticks(process)
    if has_same_start is None:
        has_same_start = processes.has_started_before(process.pid, process.started_at)
    return has_same_start and processes.is_running(process.pid)


def _read_session_file(path: Path, pid: int | None) -> ClaudeProcess | None:
    """Decode `path`, for the process that has `pid` in our namespace if the caller knows that.

    A field of an unexpected type counts as missing, so that a new release of Claude Code does not hide the process.
    """
    try:
        content = files.read_json_object(path)
    except RestarterError:
        return None
    texts = {key: value for key, value in content.items() if isinstance(value, str)}
    inner_pid, start_ticks = int(path.stem), texts.get("procStart")
    pid = pid or _translate_pid(inner_pid, start_ticks, texts.get("pidDomain"))
    if pid is None or not CONVERSATION_ID.fullmatch(texts.get("sessionId", "")):
        return None
    # Two sandboxes can assign the same pid, and then both write their status into this file.
    has_own_status = pid == inner_pid
    # A background job is named after its first prompt, with no source.
    is_named_by_user = texts.get("nameSource") == "user" or not (texts.get("nameSource") or texts.get("jobId"))
    return ClaudeProcess(
        pid=pid,
        conversation_id=texts["sessionId"],
        cwd=texts.get("cwd"),
        name=texts.get("name") if is_named_by_user or _has_named_job(path.parents[1], texts.get("jobId")) else None,
        started_at=_get_timestamp(content, "startedAt"),
        status=texts.get("status") if has_own_status else None,
        status_at=_get_timestamp(content, "statusUpdatedAt") if has_own_status else 0,
        has_permission_prompt=has_own_status and content.get("waitingFor") not in (None, "dialog open"),
        entrypoint=texts.get("entrypoint"),
        version=texts.get("version"),
        start_ticks=start_ticks,
        is_in_tmux="tmux" in content,
        job_id=texts.get("jobId"),
        parked_job_id=texts.get("parkedJobId"),
        is_detached=content.get("unwatched") is True,
        identity=start_ticks and f"{inner_pid}@{start_ticks}",
    )


def _has_named_job(claude_directory: Path, job_id: str | None) -> bool:
    """Only the job's own file says that `claude --bg -n` gave the name."""
    with suppress(RestarterError):
        return bool(
            job_id and files.read_json_object(paths.get_job_file(claude_directory, job_id)).get("nameSource") == "user"
        )
    return False


def _translate_pid(inner_pid: int, start_ticks: str | None, namespace: str | None) -> int | None:
    """Return our pid for a process that may be in another PID namespace, or None if it is not visible from ours."""
    if namespace:
        is_foreign = not namespace.endswith(processes.get_pid_namespace())
    else:  # Older releases do not name the namespace.
        is_foreign = bool(start_ticks) and processes.get_start_ticks(inner_pid) not in (None, start_ticks)
    return processes.find_outer_pid(inner_pid, start_ticks) if is_foreign else inner_pid


def _compare_start_ticks(process: ClaudeProcess) -> bool | None:
    """Return whether the file's start time is that of the process that has its pid now, or None if unknown."""
    actual_ticks = processes.get_start_ticks(process.pid) if process.start_ticks else None
    return actual_ticks == process.start_ticks if actual_ticks else None


def _get_timestamp(content: dict[str, Any], key: str) -> float:
    milliseconds = content.get(key)
    return milliseconds / 1000 if isinstance(milliseconds, int | float) else 0
