"""Queries an interactive POSIX shell for its definitions of `claude`, after all the user's startup files have run."""

import os
import re
import subprocess
import sys
import time

import msgspec

from claude_restarter.errors import RestarterError
from claude_restarter.system import polling, processes

if sys.platform != "win32":
    from claude_restarter.system import pty

TIMEOUT_SECONDS = 15
_SEPARATOR = "<claude-restarter-probe>"
_MAX_OUTPUT_BYTES = 1 << 20
# Each probe prints the alias and the function, between separators. In fish, an abbreviation counts as the alias.
_SH_PROBE = (
    r"\command printf '{0}'; \alias claude 2>&-; \command printf '{0}'; \typeset -f claude; \command printf '{0}'"
)
_FISH_PROBE = (
    "builtin printf '{0}'; abbr --show | string replace -rf '^abbr .*?-- claude ' claude=; builtin printf '{0}'; "
    "builtin functions claude | command cat; builtin printf '{0}'"
)


class Definitions(msgspec.Struct, frozen=True):
    """The shell's output for the alias and the function named `claude`, which is empty if that is not defined."""

    alias: str
    function: str


def query_definitions(shell: str, program: str) -> Definitions | None:
    """Start `program`, which is a `shell`, on a pseudo-terminal. Return None if it never runs the probe.

    The probe is an argument, and nothing is typed: a startup file may have replaced the shell with any program.
    """
    probe = (_FISH_PROBE if shell == "fish" else _SH_PROBE).format(_SEPARATOR)
    command = [program, *["-l"] * (sys.platform == "darwin"), "-i", "-c", probe]
    # A startup file that starts tmux skips that if $TMUX is set, and no tmux command can connect to this socket.
    environment = {"TMUX": f"{os.devnull}/tmux,0,0"} | dict(os.environ)
    parts = os.fsdecode(_run_on_pty(command, environment)).replace("\r\n", "\n").split(_SEPARATOR)
    if len(parts) <= 3:
        return None
    return Definitions(*(re.sub(r"\x1b\[[\d;]*m", "", part).strip() for part in parts[-3:-1]))


def _run_on_pty(command: list[str], environment: dict[str, str]) -> bytes:
    """Run `command` on a pseudo-terminal, kill whatever it leaves running, and return its output."""
    if sys.platform != "win32":
        with pty.open_pty() as (master_fd, slave_fd):
            try:
                process = subprocess.Popen(command, env=environment, preexec_fn=lambda: os.login_tty(slave_fd))
            except OSError as error:
                raise RestarterError(f"could not start {command[0]}: {error.strerror}") from error
            output = _read_output(process, master_fd)
            processes.kill_process_group(process.pid)
        process.wait()
        return output
    raise NotImplementedError("Windows has no pseudo-terminals")


def _read_output(process: subprocess.Popen[bytes], descriptor: int) -> bytes:
    """Return the last output on `descriptor`, once `process` has exited or TIMEOUT_SECONDS have passed."""
    output, deadline = b"", time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        has_exited = process.poll() is not None
        if polling.wait_readable([descriptor], 0.05):
            output = output[-_MAX_OUTPUT_BYTES:] + os.read(descriptor, 1 << 16)
        elif has_exited:
            break
    return output
