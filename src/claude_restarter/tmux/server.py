"""A running tmux server: its socket, its directory, and the program that can connect to it."""

import errno
import os
import shutil
import signal
import socket
import stat
import sys
from contextlib import suppress

from claude_restarter.system import processes
from claude_restarter.system.polling import wait_until
from claude_restarter.tmux import PaneTarget

if sys.platform == "win32":
    raise ImportError

_PRIVATE_FILE_NAMES = {"tmux", "tmux.lock", "error", "request", "response", "descriptors", "output", "closed"}
_RESTORE_TIMEOUT_SECONDS = 2


def find_pane(pid: int, environment: dict[str, str]) -> PaneTarget | None:
    """Return the pane of process `pid`. $TMUX alone is no proof: editors and terminals inherit it from a pane."""
    with suppress(KeyError, ValueError):
        socket_path, server_pid, _ = environment["TMUX"].rsplit(",", 2)
        pane_id = environment["TMUX_PANE"]
        program = find_client_program(int(server_pid), shutil.which("tmux", path=environment.get("PATH")) or "tmux")
        restore_socket(socket_path, int(server_pid))
        tty = _expand_format(program, socket_path, "-t", pane_id, "#{pane_tty}")
        if (processes.read_terminal_statuses([pid]) or {})[pid].tty == tty:
            return PaneTarget(program, socket_path, int(server_pid), pane_id, tty, is_private=False)
    return None


def find_client_program(server_pid: int, original_path: str) -> str:
    """Return the tmux to use with the server that `original_path` started. Another version may fail to connect.

    Linux keeps the executable of a running server after an upgrade. Elsewhere this is the installed tmux.
    """
    installed_path = shutil.which(original_path) or shutil.which("tmux") or original_path
    server_path = f"/proc/{server_pid}/exe"
    with suppress(OSError):
        is_replaced = not (os.path.exists(installed_path) and os.path.samefile(server_path, installed_path))
        if is_replaced and _is_tmux(server_pid) and get_version(server_path) not in ("", get_version(installed_path)):
            return server_path
    return installed_path


def get_version(program: str) -> str:
    """Return the version of the tmux `program`; empty if it does not start."""
    return processes.read_command_output([program, "-V"]).removeprefix("tmux ")


def get_server_version(program: str, socket_path: str) -> str:
    """Return the version of the server at `socket_path`; empty if `program` gets no reply from it."""
    return _expand_format(program, socket_path, "#{version}")


def is_listening(socket_path: str) -> bool:
    """Return whether a server of this user listens at `socket_path`. Its pid is no proof: a zombie keeps it."""
    try:
        owner_id = os.stat(socket_path).st_uid
    except OSError:
        return False
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return owner_id == os.geteuid() and probe.connect_ex(socket_path) not in (errno.ECONNREFUSED, errno.ENOENT)


def restore_socket(socket_path: str, server_pid: int) -> None:
    """Have the server create `socket_path` again if a cleaner of /tmp has deleted it."""
    if os.path.lexists(socket_path) or not owns_socket(server_pid, socket_path):
        return
    directory = os.path.dirname(socket_path)
    with suppress(OSError):
        if not os.path.lexists(directory):
            os.makedirs(directory, 0o700, exist_ok=True)
        if _is_private_directory(directory):
            os.kill(server_pid, signal.SIGUSR1)
            wait_until(lambda: is_listening(socket_path), _RESTORE_TIMEOUT_SECONDS, 0.01)


def owns_socket(pid: int, socket_path: str) -> bool:
    """Return whether process `pid` is the tmux that created `socket_path`, which may have been deleted since."""
    return _is_tmux(pid) and socket_path in processes.list_socket_paths(pid)


def has_closed_marker(socket_path: str) -> bool:
    """Return whether `session.sh` saw Claude Code exit, as opposed to the private server dying under it."""
    return os.path.exists(f"{os.path.dirname(socket_path)}/closed")


def remove_stale_directory(socket_path: str) -> None:
    """Remove the directory of the private server at `socket_path`, unless that server still runs."""
    if not is_listening(socket_path):
        remove_private_directory(os.path.dirname(socket_path))


def remove_private_directory(directory: str) -> None:
    """Remove a private server's `directory`, if it holds only our files."""
    with suppress(OSError):
        if _is_private_directory(directory):
            for name in _PRIVATE_FILE_NAMES & set(os.listdir(directory)):
                os.unlink(f"{directory}/{name}")
            os.rmdir(directory)


def _is_private_directory(directory: str) -> bool:
    """Check the owner and the mode: once our directory was deleted, any user could create one of that name."""
    status = os.lstat(directory)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _is_tmux(pid: int) -> bool:
    return processes.get_name(pid).startswith("tmux")


def _expand_format(program: str, socket_path: str, *arguments: str) -> str:
    return processes.read_command_output([program, "-S", socket_path, "display-message", "-p", *arguments])
