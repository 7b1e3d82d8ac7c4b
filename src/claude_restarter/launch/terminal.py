"""Start an interactive Claude Code in a pane, and fork its monitor. This runs before Claude Code starts."""

import os
import sys
lazy import subprocess
lazy from typing import NoReturn

from claude_restarter import ESCAPE_PID_VARIABLE
from claude_restarter.launch.fallback import BROKEN_MESSAGE, WARNING_SECONDS, exec_unmonitored, load_site_packages
from claude_restarter.system import commands
from claude_restarter.system.commands import Command, Environment, exec_command
lazy from claude_restarter import paths
lazy from claude_restarter.launch import monitor, private_server
lazy from claude_restarter.system.pty import run_behind_proxy
lazy from claude_restarter.tmux import PaneTarget
lazy from claude_restarter.tmux.passthrough import open_pane_pipe

if sys.platform == "win32":
    raise ImportError


TMUX_TIMEOUT_SECONDS = 2


def start_from_shell(state_directory: str, command: Command) -> NoReturn:
    """Run `command` in a monitored pane, unless this is a background job or `state_directory` is unwritable."""
    if not commands.is_foreground_job():  # tmux would take the screen from the shell.
        exec_unmonitored(command, "it starts in the background")
    if not _is_writable(state_directory):
        exec_unmonitored(command, f"could not write to {state_directory!r}")
    start_in_pane(command)


def start_in_pane(command: Command, session_id: str | None = None) -> NoReturn:
    """Run `command` in this pane, or in a private server. `session_id` is an interrupted session that it continues."""
    if (tmux_path := commands.find_executable("tmux", command.environment)) is None:
        _start_without_tmux(command, "could not find tmux")
    if _is_in_pane(tmux_path, command.environment):
        _fork_monitor(command, tmux_path, (os.getpid(), os.ttyname(1), dict(os.environ)), session_id, is_private=False)
        exec_command(command)
    _fork_monitor(command, tmux_path, private_server.start_server(tmux_path, command), session_id, is_private=True)
    os._exit(0)


def run_in_detached_pane(tmux_path: str, command: Command, session_id: str) -> None:
    """Run `command`, which continues `session_id`, in a private server that no terminal shows, and monitor it."""
    _run_monitor(command, tmux_path, private_server.start_detached_server(tmux_path, command), session_id, True)


def start_after_tmux_failure(directory: str) -> NoReturn:
    """Run the command that the private server in `directory` never fetched. `session.sh` calls this."""
    commands.reset_interrupt_handler()
    command = private_server.receive_command(directory, None)
    _start_without_tmux(command, f"could not start tmux 3.2a or later ({private_server.discard_server(directory)})")


def _fork_monitor(
    command: Command, tmux_path: str, process: private_server.PaneProcess, session_id: str | None, is_private: bool
) -> None:
    """Run the monitor in a grandchild, so that Claude Code has no child of ours. A failed fork is ignored."""
    try:
        child_pid = os.fork()
    except OSError:
        return
    if child_pid:
        os.waitpid(child_pid, 0)
        return
    try:
        commands.fork_detached(lambda: _run_monitor(command, tmux_path, process, session_id, is_private))
    finally:
        os._exit(0)


def _run_monitor(
    command: Command, tmux_path: str, process: private_server.PaneProcess, session_id: str | None, is_private: bool
) -> None:
    pid, tty, environment = process
    socket_path, pane_id = environment["TMUX"].rsplit(",", 2)[0], environment["TMUX_PANE"]
    try:
        load_site_packages()
        output_descriptor = open_pane_pipe(tmux_path, socket_path, pane_id) if is_private else None
        target = PaneTarget.from_environment(tmux_path, tty, environment, is_private)
        monitor.monitor_new_pane(command, pid, target, session_id, output_descriptor)
    except Exception:
        # Claude Code has the screen by now, and would draw over anything but a message of tmux's.
        arguments = ["display-message", "-d", str(3000 * WARNING_SECONDS), "-t", pane_id, BROKEN_MESSAGE]
        exec_command(Command(tmux_path, ["-S", socket_path, *arguments], dict(os.environ)))


def _start_without_tmux(command: Command, cause: str) -> NoReturn:
    """The mod can resume the session, but only a key closes the limit menu, so a proxy can add that."""
    try:
        load_site_packages()
        if os.isatty(0) and paths.has_plugin(paths.get_config_dir_variable(command.environment)):
            print(f"claude-restarter: {cause}, so only the plugin watches this session", file=sys.stderr, flush=True)
            command.environment[ESCAPE_PID_VARIABLE] = str(os.getpid())
            run_behind_proxy(command)
    except Exception:
        command.environment.pop(ESCAPE_PID_VARIABLE, None)
    exec_unmonitored(command, cause)


def _is_in_pane(tmux_path: str, environment: Environment) -> bool:
    """$TMUX alone is no proof: editors and terminals inherit it from the pane that started them."""
    if not (environment.get("TMUX") and (pane_id := environment.get("TMUX_PANE"))):
        return False
    if _is_session_leader_pane(pane_id, environment["TMUX"].split(",")[-2:][0]):
        return True
    argv = [tmux_path, "display-message", "-p", "-t", pane_id, "#{pane_tty}"]
    try:
        result = subprocess.run(
            argv, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=TMUX_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return False
    return os.fsdecode(result.stdout).strip() == os.ttyname(1)


def _is_session_leader_pane(pane_id: str, server_pid: str) -> bool:
    """Return whether that server started this terminal's session leader for `pane_id`.

    Linux answers from /proc in a fraction of the time that tmux, or the import of psutil, would take.
    """
    leader = f"/proc/{os.getsid(0)}"
    try:
        with open(f"{leader}/stat", "rb", 0) as stat_file, open(f"{leader}/environ", "rb", 0) as environ_file:
            _, parent_pid, _, _, tty_number = os.fsdecode(stat_file.read()).rpartition(")")[2].split()[:5]
            is_in_pane = f"TMUX_PANE={pane_id}" in os.fsdecode(environ_file.read()).split("\0")
            return is_in_pane and parent_pid == server_pid and int(tty_number) == os.fstat(1).st_rdev
    except OSError:
        return False


def _is_writable(directory: str) -> bool:
    """Return whether `directory` can be written to, or created."""
    while directory and not os.path.exists(directory):
        directory = directory.rpartition("/")[0]
    return os.access(f"{directory}/.", os.W_OK | os.X_OK)
