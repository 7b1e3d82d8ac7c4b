"""Show a running session's pane in this terminal."""

import os
import subprocess
import sys

from claude_restarter.errors import RestarterError
from claude_restarter.launch import private_server
from claude_restarter.system.commands import Command, exec_command, get_caller_environment
from claude_restarter.tmux import PaneTarget, server

if sys.platform == "win32":
    raise ImportError

_ALTERNATIVE = "To continue in this terminal instead, run `claude --resume` in the session's directory."


def attach_pane(session_id: str, pane: PaneTarget) -> None:
    """Run a tmux client for `pane`, and exit with it. Raise `RestarterError` if no client can connect."""
    server.restore_socket(pane.socket_path, pane.server_pid)
    if not server.is_listening(pane.socket_path):
        raise RestarterError(
            f"could not attach to {session_id}: its tmux socket {pane.socket_path} no longer exists\n{_ALTERNATIVE}"
        )
    tmux_path = server.find_client_program(pane.server_pid, pane.tmux_path)
    client, version = _build_client_command(tmux_path, pane), server.get_server_version(tmux_path, pane.socket_path)
    if version and version == server.get_version(tmux_path):
        exec_command(client)
    # Some versions are compatible, and only an attempt shows which.
    exit_code = subprocess.run(client.argv, env=client.environment).returncode if version else 1
    if exit_code and server.is_listening(pane.socket_path):
        expected = f"tmux {version}" if version else "the tmux that started it"
        raise RestarterError(
            f"could not attach to {session_id}: tmux was upgraded or removed since it started\n"
            f"Put {expected} back at {pane.tmux_path}, and attach again.\n{_ALTERNATIVE}"
        )
    sys.exit(exit_code)


def _build_client_command(tmux_path: str, pane: PaneTarget) -> Command:
    environment, directory = get_caller_environment(), os.path.dirname(pane.socket_path)
    if pane.is_private:
        return private_server.build_script_command("attach", tmux_path, directory, environment, pane.server_pid)
    is_inside = environment.get("TMUX", "").startswith(f"{pane.socket_path},")
    arguments = ["-S", pane.socket_path, "switch-client" if is_inside else "attach-session", "-t", pane.pane_id]
    return Command(tmux_path, arguments, private_server.ensure_terminfo(environment))
