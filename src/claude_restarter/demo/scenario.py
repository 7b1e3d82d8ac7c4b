"""Runs the real launcher and monitor with a fake Claude Code, in a temporary home directory.

Each scenario prints its progress through `echo`. It returns the final output of each command that it shows, or none
if nothing was resumed.
"""

import json
import os
import select
import shlex
import site
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from claude_restarter import paths

if sys.platform != "win32":
    from claude_restarter.system import pty

_TIMEOUT_SECONDS = 40
_PROMPT = "migrate the billing tables"
_FOLLOW_UP = "open a pull request"
_INHERITED_VARIABLES = ("PATH", "LANG", "LC_ALL", "TZ", "TERMINFO_DIRS", "TMUX_TMPDIR")
_CONFIG = {"marginSeconds": 1, "notifications": False, "keepAwake": False}
_CLI_COMMAND = (sys.executable, "-m", "claude_restarter")
_FAKE_HEADLESS_CLAUDE = """
import sys
if "--resume" in sys.argv:
    print("Migrated invoices, customers, payments and refunds.")
else:
    print("You've hit your 5-hour limit \\u00b7 resets in 6s")
    sys.exit(1)
"""


def run_pane_scenario(echo: Callable[[str], None]) -> dict[str, str]:
    """Resume an interactive session in tmux, started by the real shell function, and send it a follow-up."""
    has_terminal = os.isatty(0) and os.isatty(1) and os.environ.get("TERM", "dumb") != "dumb"
    with tempfile.TemporaryDirectory(prefix="claude-restarter-demo-") as directory:
        home = Path(directory)
        environment = _set_up_pane_home(home, has_terminal)
        # The path is absolute, so that the user's real `claude` can never start instead.
        fake_claude = [str(home / "claude"), "-I", "-Xutf8", str(Path(__file__).with_name("fake_claude.py"))]
        define_function = f'eval "$({shlex.join(_CLI_COMMAND)} install --print --shell bash)"'
        script = f"{define_function}; claude --claude-restarter-program {shlex.join(fake_claude)}"
        command = ["bash", "--norc", "--noprofile", "-c", script]
        echo("A simulated Claude Code starts in tmux and hits a usage limit. It gets no input from you.")
        echo(f"From another terminal: claude-restarter then {shlex.quote(_FOLLOW_UP)}\n")
        log, outputs = _MonitorLog(home, echo), dict[str, str]()
        threading.Thread(target=_simulate_user, args=(log, environment, outputs), daemon=True).start()
        try:
            if has_terminal:
                exit_code = subprocess.run(command, env=environment, cwd=home, check=False).returncode
                echo("\nThe monitor's log:")
            else:
                exit_code = _run_on_pty(command, environment, home, log.print_new_lines)
        finally:
            _wait_for_monitor_exit(home)
        log.print_new_lines()
    return {} if exit_code else outputs


def run_headless_scenario(echo: Callable[[str], None]) -> dict[str, str]:
    """Resume a `claude -p` run. This needs no tmux, and works on Windows."""
    with tempfile.TemporaryDirectory(prefix="claude-restarter-demo-", ignore_cleanup_errors=True) as directory:
        home = Path(directory)
        (home / ".claude-restarter.json").write_text(json.dumps(_CONFIG))
        (home / "claude.py").write_text(_FAKE_HEADLESS_CLAUDE)
        environment = (
            os.environ
            | paths.build_home_variables(home)
            | {"PYTHONUSERBASE": site.getuserbase(), "CLAUDECODE": "", "CLAUDE_RESTARTER": ""}
        )
        # The path is absolute, so that the user's real `claude` can never start instead.
        command = [*_CLI_COMMAND, "exec", "--", sys.executable, "-IXutf8", str(home / "claude.py"), "-p", _PROMPT]
        echo(f'A simulated Claude Code hits a usage limit in: claude -p "{_PROMPT}"\n')
        if subprocess.call(command, env=environment, cwd=home, stdin=subprocess.DEVNULL):
            return {}
        return {
            "status": _get_table(subprocess.check_output([*_CLI_COMMAND, "status"], env=environment, encoding="utf-8"))
        }


def _get_table(status_output: str) -> str:
    """Return the header and the only session's row."""
    return "\n".join(status_output.splitlines()[:2])


class _MonitorLog:
    """The log files under `home`, printed incrementally through `echo`."""

    def __init__(self, home: Path, echo: Callable[[str], None]) -> None:
        self._home, self._echo, self._printed_line_count = home, echo, 0

    def read_lines(self) -> list[str]:
        return [line for path in self._home.rglob("*.log") for line in path.read_text("utf-8").splitlines()]

    def print_new_lines(self) -> None:
        lines = self.read_lines()
        for line in lines[self._printed_line_count :]:
            timestamp, _, message = line.split(" ", 2)
            self._echo(f"  {timestamp[11:19]}  {message}")
        self._printed_line_count = len(lines)


def _simulate_user(log: _MonitorLog, environment: dict[str, str], outputs: dict[str, str]) -> None:
    """Queue the follow-up during the wait. Once it has finished, add the output of two commands to `outputs`."""

    def run_after_log_message(message: str, *arguments: str) -> str:
        while not any(message in line for line in log.read_lines()):
            time.sleep(0.2)
        command = [sys.executable, "-Xutf8", "-m", "claude_restarter", *arguments]
        home = environment["HOME"]  # In the user's repository, `then` would reject the fake session.
        return subprocess.run(
            command, env=environment, cwd=home, capture_output=True, encoding="utf-8", check=False
        ).stdout

    with suppress(OSError):
        run_after_log_message("waiting", "then", _FOLLOW_UP)
        outputs["status"] = _get_table(run_after_log_message("finished", "status"))
        outputs["usage"] = run_after_log_message("finished", "usage")


def _set_up_pane_home(home: Path, has_terminal: bool) -> dict[str, str]:
    """Create the config file and the `claude` link in `home`, and return the scenario's environment."""
    (home / ".claude-restarter.json").write_text(json.dumps(_CONFIG | {"pollIntervalSeconds": 1}))
    (home / "claude").symlink_to(sys.executable)
    return {
        **{name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ},
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "TERMINFO": os.environ.get("TERMINFO") or str(Path.home() / ".terminfo"),
        "TERM": os.environ["TERM"] if has_terminal else "xterm",
    }


def _run_on_pty(command: list[str], environment: dict[str, str], home: Path, on_poll: Callable[[], None]) -> int:
    """Run `command` on a pseudo-terminal whose output is discarded, and return its exit code."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    if sys.platform != "win32":
        with pty.open_pty() as (master_fd, slave_fd):
            process = subprocess.Popen(command, env=environment, cwd=home, preexec_fn=lambda: os.login_tty(slave_fd))
            while process.poll() is None and time.monotonic() < deadline:
                if select.select([master_fd], [], [], 0.2)[0]:
                    with suppress(OSError):
                        os.read(master_fd, 1 << 16)
                on_poll()
        return process.wait()
    raise NotImplementedError("Windows has no pseudo-terminals")


def _wait_for_monitor_exit(home: Path) -> None:
    """Block until the monitor has removed its control FIFO, because it writes to `home`, which is deleted next."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while any(home.rglob("*.pipe")) and time.monotonic() < deadline:
        time.sleep(0.1)
