"""Inspect, watch, start and kill processes."""

import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

import psutil
from msgspec import Struct

from claude_restarter.system.commands import build_subprocess_args

COMMAND_TIMEOUT_SECONDS = 5
_DEATH_VARIABLE = "ON_PARENT_DEATH"  # Not an argument, or killing the parent by its name would kill its watcher too.

# `Popen` arguments for a child that Ctrl+C and a closed terminal must not reach.
if sys.platform == "win32":
    _DETACHED_FLAGS = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
    NEW_SESSION: dict[str, Any] = {"creationflags": _DETACHED_FLAGS}
    # A terminal or an editor can put its children in a job that ends with it. Not every job permits breakaway.
    _ORPHAN_SCRIPT = f"""import subprocess, sys
try: subprocess.Popen(sys.argv[1:], creationflags={_DETACHED_FLAGS | subprocess.CREATE_BREAKAWAY_FROM_JOB})
except PermissionError: subprocess.Popen(sys.argv[1:], creationflags={_DETACHED_FLAGS})"""
    _ORPHAN_PREFIX = [sys.executable, "-ISc", _ORPHAN_SCRIPT]
    _DEATH_SCRIPT = f"""import os, shlex, subprocess, sys, time
if not sys.stdin.readline():
    time.sleep(float(sys.argv[1]))
    subprocess.Popen(shlex.split(os.environ.pop("{_DEATH_VARIABLE}")), creationflags={_DETACHED_FLAGS})"""
    _DEATH_PREFIX = [sys.executable, "-ISc", _DEATH_SCRIPT]
else:
    NEW_SESSION: dict[str, Any] = {"start_new_session": True}
    _ORPHAN_PREFIX = ["/bin/sh", "-c", '"$@" &', "sh"]
    _DEATH_SCRIPT = f"""exec 3<&0; command=${_DEATH_VARIABLE}; unset {_DEATH_VARIABLE}
(read -r _ <&3 || {{ command -p sleep "$0"; eval "exec $command" 3<&-; }}) &"""
    _DEATH_PREFIX = ["/bin/sh", "-c", _DEATH_SCRIPT]


class TerminalStatus(Struct, frozen=True):
    """A process's controlling terminal, and whether it receives the keys typed there."""

    tty: str
    is_foreground: bool


class ExitWatcher:
    """Detects the exit of process `pid`, which need not be a child. `descriptors` become readable then, if any."""

    def __init__(self, pid: int | None) -> None:
        self.descriptors: list[int] = []
        self._process = _query_process(pid, lambda process: process)
        if pid is None or self._process is None:
            return
        with suppress(OSError, AttributeError):
            if sys.platform == "linux":
                self.descriptors = [os.pidfd_open(pid)]
            elif sys.platform != "win32":
                queue = select.kqueue()
                queue.control([select.kevent(pid, select.KQ_FILTER_PROC, fflags=select.KQ_NOTE_EXIT)], 0)
                self.descriptors = [os.dup(queue.fileno())]

    def has_exited(self, timeout_seconds: float = 0) -> bool:
        """Return whether the process has exited, after waiting at most `timeout_seconds` for that."""
        if self.descriptors:
            return bool(select.select(self.descriptors, [], [], timeout_seconds)[0])
        if timeout_seconds:
            time.sleep(min(timeout_seconds, 1))  # psutil's own wait would poll 25 times a second.
        return not (self._process and self._process.is_running() and is_running(self._process.pid))

    def close(self) -> None:
        """Close `descriptors`."""
        while self.descriptors:
            os.close(self.descriptors.pop())


class ParentDeathPipe:
    """Runs `argv` `delay_seconds` after this process has exited, however it exits, unless `close_pipe` was called.

    Outside Windows, the process that waits is not our descendant, so that it survives when our process tree is killed.
    """

    def __init__(self, argv: list[str], delay_seconds: int = 0) -> None:
        command, environment = [*_DEATH_PREFIX, str(delay_seconds)], os.environ | {_DEATH_VARIABLE: shlex.join(argv)}
        self._child = subprocess.Popen(
            command, env=environment, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, cwd="/", **NEW_SESSION
        )
        if sys.platform != "win32":
            self._child.wait()

    def close_pipe(self) -> None:
        """End the waiting process without running `argv`."""
        self._child.communicate(b"\n")


def is_running(pid: int | None) -> bool:
    """Return whether process `pid` exists and is no zombie."""
    return _query_process(pid, psutil.Process.status) not in (None, psutil.STATUS_ZOMBIE)


def select_running_pids(pids: set[int]) -> set[int]:
    """Return those of `pids` for which `is_running` is true, at a cost that does not grow with their number."""
    return set(filter(is_running, pids.intersection(psutil.pids()))) if pids else set()


def is_suspended(pid: int | None) -> bool:
    """Return whether a signal or a debugger has stopped process `pid`."""
    return _query_process(pid, psutil.Process.status) in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


def has_started_before(pid: int, timestamp: float) -> bool:
    """Return whether process `pid` started by `timestamp`, within 2 s. A later one has reused the pid."""
    started_at = _query_process(pid, psutil.Process.create_time)
    return started_at is not None and started_at < timestamp + 2


def get_environment(pid: int) -> dict[str, str]:
    """Return the environment with which process `pid` started; empty if it cannot be read."""
    return _query_process(pid, psutil.Process.environ) or {}


def get_argv(pid: int) -> list[str]:
    """Return the command line of process `pid`; empty if it cannot be read."""
    return _query_process(pid, psutil.Process.cmdline) or []


def get_name(pid: int) -> str:
    """Return the name of process `pid`; empty if it cannot be read."""
    return _query_process(pid, psutil.Process.name) or ""


def list_socket_paths(pid: int) -> list[str]:
    """Return the paths to which process `pid` has bound Unix sockets, also those that were deleted since."""
    return [str(each.laddr) for each in _query_process(pid, lambda process: process.net_connections("unix")) or []]


def list_ancestors(pid: int) -> list[int]:
    """Return the pids of the ancestors of process `pid`, nearest first."""
    return [parent.pid for parent in _query_process(pid, psutil.Process.parents) or []]


def list_descendants(pid: int) -> list[int]:
    """Return the pids of the descendants of process `pid`, each after its parent."""
    return [child.pid for child in _query_process(pid, lambda process: process.children(recursive=True)) or []]


def has_new_process(directory: str, max_age_seconds: float) -> bool:
    """Return whether a process other than this one and its ancestors has just started in `directory`."""
    own_pids, since = {os.getpid(), *list_ancestors(os.getpid())}, psutil.Process().create_time() - max_age_seconds
    return any(
        _query_process(
            pid, lambda process: process.create_time() > since and os.path.samefile(process.cwd(), directory)
        )
        for pid in set(psutil.pids()) - own_pids
    )


def has_other_process(pattern: str) -> bool:
    """Return whether the command line of a process other than this one and its ancestors matches `pattern`."""
    own_pids = {os.getpid(), *list_ancestors(os.getpid())}
    return any(re.search(pattern, " ".join(get_argv(pid))) for pid in set(psutil.pids()) - own_pids)


def read_terminal_statuses(pids: Iterable[int]) -> dict[int, TerminalStatus] | None:
    """Return the status of each of `pids` that is running, or None if `ps` does not work.

    psutil has no foreground process group, and its map of terminals goes stale.
    """
    if not (running_pids := ",".join(str(pid) for pid in pids if is_running(pid))):
        return {}
    program = shutil.which("ps", path=os.defpath) or "ps"
    output = read_command_output([program, "-opid=", "-opgid=", "-otpgid=", "-ostat=", "-otty=", "-p", running_pids])
    with suppress(ValueError):
        return {
            int(pid): TerminalStatus(f"/dev/{tty}", group == foreground_group and state[0] not in "TtZ")
            for pid, group, foreground_group, state, tty in map(str.split, output.splitlines())
        } or None
    return None


def get_start_ticks(pid: int) -> str | None:
    """Return when process `pid` started, in ticks since boot, on Linux. psutil's value moves with the clock."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
    return None


def get_innermost_pid(pid: int) -> int:
    """Return the pid that process `pid` has in its own PID namespace."""
    with suppress(OSError), open(f"/proc/{pid}/status", "rb") as file:
        return next((int(line.split()[-1]) for line in file if line.startswith(b"NSpid:")), pid)
    return pid


def get_pid_namespace() -> str:
    """Return the name of our PID namespace, such as `pid:[4026531836]`; empty where the system has none."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""


def find_outer_pid(inner_pid: int, start_ticks: str | None) -> int | None:
    """Return our pid for the process that started at `start_ticks` and has `inner_pid` in a nested PID namespace."""
    candidates = (pid for pid in psutil.pids() if start_ticks and get_start_ticks(pid) == start_ticks)
    return next((pid for pid in candidates if get_innermost_pid(pid) == inner_pid), None)


@cache
def get_host_id() -> str | None:
    """Return a hash of Linux's machine ID. A host name would not do: it changes with the network."""
    with suppress(OSError):
        if machine_id := Path("/etc/machine-id").read_bytes().strip():
            return f"{zlib.crc32(machine_id):08x}"  # hashlib would load OpenSSL, which is 4 MB for each monitor.
    return None


def run_command(argv: list[str], timeout_seconds: float, **options: Any) -> bytes:
    """Run `argv` with no input and `subprocess.run`'s `options`, and return its standard output.

    Raise `OSError` if it does not start, and `SubprocessError` if it fails or times out.
    """
    options = {"check": True, "stdin": DEVNULL, "stdout": PIPE, "stderr": DEVNULL} | options
    return bytes(subprocess.run(build_subprocess_args(argv), timeout=timeout_seconds, **options).stdout or b"")


def read_command_output(argv: list[str]) -> str:
    """Return the stripped standard output of `argv`, with any exit code; empty if it does not start or times out."""
    with suppress(OSError, subprocess.TimeoutExpired):
        return os.fsdecode(run_command(argv, COMMAND_TIMEOUT_SECONDS, check=False)).strip()
    return ""


def start_orphan(argv: list[str], environment: Mapping[str, str] | None) -> None:
    """Start `argv` as a process that does not descend from this one."""
    subprocess.run(
        [*_ORPHAN_PREFIX, *argv], env=environment, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, **NEW_SESSION
    )


def start_detached(argv: list[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Start `argv` as a child that outlives this process and its terminal."""
    return subprocess.Popen(argv, env=environment, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, **NEW_SESSION)


def kill_process_group(pid: int) -> None:
    """Kill a child that was started with `NEW_SESSION`, and its descendants."""
    if sys.platform == "win32":
        for member_pid in (*list_descendants(pid), pid):
            _query_process(member_pid, psutil.Process.kill)
    else:
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


def kill_process_tree(pid: int) -> None:
    """Like `kill_process_group`, and also kill the descendants that have left the group."""
    descendant_pids = list_descendants(pid)
    kill_process_group(pid)
    for descendant_pid in descendant_pids:
        _query_process(descendant_pid, psutil.Process.kill)


def build_group_kill_argv(pid: int) -> list[str]:
    """Return a command that does what `kill_process_group` does."""
    if sys.platform == "win32":
        return ["taskkill", "/F", "/T", "/PID", str(pid)]
    return ["/bin/sh", "-c", f"kill -s KILL -- -{pid:d}"]


def kill_lock_holders(lock_paths: list[Path], pattern: str) -> None:
    """Kill the other processes that have one of `lock_paths` open, and whose command line matches `pattern`."""
    resolved_paths = {str(path.resolve()) for path in lock_paths}
    killed = []
    for process in psutil.process_iter() if resolved_paths else ():
        with suppress(psutil.Error, OSError):
            is_candidate = process.pid != os.getpid() and re.search(pattern, " ".join(process.cmdline()))
            if is_candidate and any(file.path in resolved_paths for file in process.open_files()):
                process.kill()
                killed.append(process)
    psutil.wait_procs(killed, timeout=1)


def terminate_with_parent(parent_pid: int) -> None:
    """Raise SIGTERM in the main thread once `parent_pid` has exited. A PowerShell function has no such parent."""
    if sys.platform != "win32":
        main_thread_id = threading.get_ident()

        def watch_parent() -> None:
            watcher = ExitWatcher(parent_pid if os.getppid() == parent_pid else None)
            while not watcher.has_exited(timeout_seconds=3600):
                pass
            signal.pthread_kill(main_thread_id, signal.SIGTERM)

        threading.Thread(target=watch_parent, daemon=True).start()


def _query_process[Result](pid: int | None, query: Callable[[psutil.Process], Result]) -> Result | None:
    """Return the result of `query`, or None if process `pid` does not exist or access is denied."""
    with suppress(psutil.Error, OSError, OverflowError):
        return query(psutil.Process(pid)) if pid and pid > 0 else None
    return None
