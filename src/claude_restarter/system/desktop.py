"""The desktop: notifications, which cannot delay the caller, and idle sleep, whose inhibition ends with us."""

import json
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired

from claude_restarter.config import Config
from claude_restarter.system import commands, processes

NOTIFIER_TIMEOUT_SECONDS = 30
ORDERING_TIMEOUT_SECONDS = 2  # Events arrive in order, unless one takes longer than this.
_POWERSHELL = r"${SystemRoot}\System32\WindowsPowerShell\v1.0\powershell.exe"  # PowerShell 7 cannot show a toast.
_APPLESCRIPT = ("on run argv", "display notification (item 2 of argv) with title (item 1 of argv)", "end run")
STARTUP_SECONDS = 10  # A method that does not work here fails within this time.


class Notifier:
    """Runs each notification command in a thread, and passes its failures to `log_warning`."""

    def __init__(self, log_warning: Callable[[str], None]) -> None:
        self._log_warning = log_warning
        self._threads: list[threading.Thread] = []

    def send_notification(self, title: str, body: str, event: Mapping[str, object], config: Config) -> None:
        """Show `title` and `body` on the desktop, and give `event` to `notifyCommand`, as `config` permits."""
        if config.notifications and (argv := build_desktop_command(title, body)):
            self._start_command(argv, json.dumps([title, body]).encode())
        if config.notify_command:
            program, *arguments = config.notify_command
            self._start_command([os.path.expanduser(program), *arguments], f"{json.dumps(event)}\n".encode())

    def flush(self) -> None:
        """Wait briefly for the pending commands to receive their input. They outlive this process."""
        for thread in self._threads:
            thread.join(0.5 + ORDERING_TIMEOUT_SECONDS * (len(self._threads) > 1))

    def _start_command(self, argv: list[str], data: bytes) -> None:
        previous = next((thread for thread in reversed(self._threads) if thread.name == argv[0]), None)
        thread = threading.Thread(target=self._run_command, args=(argv, data, previous), name=argv[0], daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def _run_command(self, argv: list[str], data: bytes, previous: threading.Thread | None) -> None:
        if previous:
            previous.join(ORDERING_TIMEOUT_SECONDS)
        try:
            args = commands.build_subprocess_args(argv)
            process = Popen(args, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, **processes.NEW_SESSION)
        except OSError, ValueError:
            self._log_warning(f"could not start the notifier {argv[0]}")
            return
        try:
            process.communicate(data, NOTIFIER_TIMEOUT_SECONDS)
        except TimeoutExpired:
            processes.kill_process_group(process.pid)
        if exit_code := process.wait():
            problem = f"failed with status {exit_code}" if exit_code > 0 else "hung or crashed"
            self._log_warning(f"the notifier {argv[0]} {problem}")


def build_desktop_command(title: str, body: str, platform: str = sys.platform) -> list[str] | None:
    """Return the command that shows a notification. The text is passed as arguments or as JSON, never as a script."""
    if platform == "win32":
        script = Path(commands.get_shell_file("toast.ps1")).read_text("ascii")
        return [os.path.expandvars(_POWERSHELL), "-NoProfile", "-NonInteractive", "-Command", script]
    if platform == "darwin":
        return ["osascript", *(argument for line in _APPLESCRIPT for argument in ("-e", line)), title, body]
    # notify-send interprets backslash escapes in the body, and most desktops then interpret it as markup.
    text = body.replace("\\", "\\\\").replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return ["notify-send", "--app-name=claude-restarter", "--", title, text] if shutil.which("notify-send") else None


if sys.platform == "win32":
    from concurrent.futures import Future

    from wakepy import keep

    _FAILURE_DESCRIPTION = "Windows refused"

    def _list_methods() -> list[list[str]]:
        return [["SetThreadExecutionState"]]

    class _Inhibition:
        def __init__(self, methods: list[str]) -> None:
            self._released, activation = threading.Event(), Future[None]()
            # wakepy's thread inherits `daemon` from this one. Without it, a crash would keep the process alive.
            threading.Thread(target=self._inhibit_sleep, args=(methods, activation), daemon=True).start()
            activation.result()

        def has_failed(self) -> bool:
            return False

        def release(self) -> None:
            self._released.set()

        def _inhibit_sleep(self, methods: list[str], activation: Future[None]) -> None:
            try:
                with keep.running(methods=methods, on_fail="error"):
                    activation.set_result(None)
                    self._released.wait()
            except Exception as error:
                if not activation.done():
                    activation.set_exception(OSError(error))

else:
    _FAILURE_DESCRIPTION = "caffeinate failed" if sys.platform == "darwin" else "systemd-inhibit is missing or failed"
    _REASON = "Waiting to resume Claude Code"

    def _list_methods() -> list[list[str]]:
        """Return commands that inhibit sleep while `cat` runs, which is until our end of its input is closed."""
        gnome = ["gnome-session-inhibit", "--app-id", "claude-restarter", "--reason", _REASON, "--inhibit", "suspend"]
        systemd = ["systemd-inhibit", "--what=idle:sleep", "--who=claude-restarter", f"--why={_REASON}"]
        is_gnome = "GNOME" in os.environ.get("XDG_CURRENT_DESKTOP", "")
        return [[*argv, "cat"] for argv in (["caffeinate", "-i"], gnome, systemd) if is_gnome or argv is not gnome]

    class _Inhibition:
        def __init__(self, argv: list[str]) -> None:
            self._process = Popen(argv, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, process_group=0)

        def has_failed(self) -> bool:
            return self._process.poll() is not None

        def release(self) -> None:
            with self._process:
                self._process.kill()


class SleepInhibitor:
    """Uses the first of the system's methods that works, and calls `log_warning` if none does."""

    def __init__(self, log_warning: Callable[[str], None]) -> None:
        self._log_warning, self._methods = log_warning, _list_methods()
        self._inhibition: _Inhibition | None = None
        self._started_at = 0.0

    @property
    def is_starting(self) -> bool:
        """Whether the current method may still fail, so that `set_active` has to be called again soon."""
        return self._inhibition is not None and time.monotonic() < self._started_at + STARTUP_SECONDS

    def set_active(self, is_active: bool) -> None:
        """Start or end the inhibition, and replace a method that has failed."""
        if self._inhibition and ((has_failed := self._inhibition.has_failed()) or not is_active):
            self._inhibition.release()
            self._inhibition = None
            if has_failed:
                self._discard_method()
        while is_active and self._methods and not self._inhibition:
            try:
                self._inhibition, self._started_at = _Inhibition(self._methods[0]), time.monotonic()
            except OSError:
                self._discard_method()

    def _discard_method(self) -> None:
        del self._methods[0]
        if not self._methods:
            self._log_warning(f"could not keep the machine awake (keepAwake): {_FAILURE_DESCRIPTION}")
