"""What the plugin runs. Nothing here may fail visibly. Installed plugins call `main` and this module by their names.

The `StopFailure` hook calls `main`, in every version of Claude Code. The mod runs this module with an event's name.
"""

import os
import sys
import time
from contextlib import closing, suppress

from claude_restarter import OPT_OUT_VALUE, OPT_OUT_VARIABLE
from claude_restarter.claude.runtime import INTERACTIVE_ENTRYPOINTS
lazy from claude_restarter import paths
lazy from claude_restarter.monitor import adoption, claude_processes, control, mod
lazy from claude_restarter.system import polling, processes

LAUNCHER_LEAD_SECONDS = 5  # The monitor that the shell function forks has stored its session by then.
_EXIT_CHECK_SECONDS = 5


def main() -> None:
    """Ensure a monitor after an API error. Agent SDK programs decide for themselves, and `claude -p` has its own."""
    is_interactive = os.environ.get("CLAUDE_CODE_ENTRYPOINT") in INTERACTIVE_ENTRYPOINTS
    if is_interactive and os.environ.get(OPT_OUT_VARIABLE) != OPT_OUT_VALUE:
        with suppress(Exception):
            # A teammate has no session file, and its lead handles its stops.
            pid = int(os.environ["CLAUDE_PID"])
            if process := claude_processes.read_process(paths.get_current_claude_directory(), pid):
                _ensure_monitor(process)


def handle_open() -> None:
    """Ensure a monitor for a conversation that was opened with a wait or a queue."""
    if process := claude_processes.wait_for_parent_process():
        time.sleep(LAUNCHER_LEAD_SECONDS if process.is_in_tmux else 0)
        _ensure_monitor(process)


def relay_commands() -> None:
    """Copy the monitor's commands to standard output until Claude Code exits, as `listen.sh` does outside Windows."""
    if process := claude_processes.wait_for_parent_process():
        path = mod.build_pipe_path(process.pid)
        paths.make_private_directory(path.parent)
        with closing(polling.PipeListener(path)) as listener, closing(processes.ExitWatcher(process.pid)) as watcher:
            while not watcher.has_exited():
                if polling.wait_readable([listener.descriptor], _EXIT_CHECK_SECONDS):
                    sys.stdout.buffer.write(os.read(listener.descriptor, 1 << 16))
                    sys.stdout.flush()


def _ensure_monitor(process: claude_processes.ClaudeProcess) -> None:
    config_dir = paths.get_config_dir_variable()
    # A running Claude Code keeps the plugin with which it started.
    if paths.has_plugin(config_dir) and (record := adoption.adopt_process(config_dir, process)):
        control.send_command(record.id, control.ControlCommand.OBSERVE)


if __name__ == "__main__":
    {"open": handle_open, "listen": relay_commands}[sys.argv[1]]()
