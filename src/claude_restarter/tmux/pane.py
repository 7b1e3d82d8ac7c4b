"""Capture a pane, send keys to it and set its status line, through libtmux."""

import logging
import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import libtmux
from libtmux.common import escape_trailing_separator
from libtmux.exc import LibTmuxException, TmuxCommandTimeout
from msgspec import Struct

from claude_restarter.errors import RestarterError
from claude_restarter.system.processes import ParentDeathPipe
from claude_restarter.tmux import PaneTarget, server

if sys.platform == "win32":
    raise ImportError

STATUS_OPTIONS = ("@claude-restarter", *(f"@claude-restarter-{index}" for index in range(1, 5)))
TIMEOUT_SECONDS = 5
HISTORY_ROW_COUNT = 150  # In the classic renderer, a long message can push the banner off the screen.
MIN_HEIGHT_FOR_STATUS = 14  # In a shorter terminal, Claude Code needs the row for its input box.
_PANE_FORMAT = (
    "#{pid} #{pane_id} #{pane_tty} #{session_last_attached} #{pane_height} #{cursor_y} #{cursor_x}"
    " #{?alternate_on,0,#{history_size}} #{pane_width} #{window_active_clients} #{?session_attached,attached,none}"
    " #{pane_current_command}"
)

logging.getLogger("libtmux").setLevel(logging.CRITICAL + 1)  # It logs each failed command, with the text to type.


class TmuxError(RestarterError):
    """tmux timed out, could not be run, or refused a command."""


class PaneNotFoundError(TmuxError):
    """The pane id no longer identifies the pane in which Claude Code started."""


class PaneCapture(Struct, frozen=True):
    """A pane's content, with escape sequences, and its attributes at the same instant."""

    text: str
    cursor: tuple[int, int]  # Row index in `text`, and column.
    height: int
    width: int
    is_window_active: bool
    current_command: str
    is_attached: bool
    last_attached: str


def run_commands(program: str, socket_path: str, commands: Sequence[list[str]]) -> list[str]:
    """Run `commands` in one tmux client process, and return the lines of its standard output."""
    arguments = [each for command in commands for each in (*map(escape_trailing_separator, command), ";")][:-1]
    try:
        result = libtmux.Server(socket_path=socket_path, tmux_bin=program, timeout=TIMEOUT_SECONDS).cmd(
            "-u", *arguments
        )
    except TmuxCommandTimeout as error:
        raise TmuxError("tmux does not answer") from error
    except (OSError, LibTmuxException) as error:
        raise TmuxError("tmux could not be run") from error
    if result.returncode:
        raise TmuxError(f"tmux failed: {' '.join(result.stderr) or f'exit status {result.returncode}'}")
    return result.stdout


class Pane:
    """The pane `target`. Each method that runs tmux can raise `TmuxError`."""

    def __init__(self, target: PaneTarget) -> None:
        self.target, self._program = target, target.tmux_path
        self._buffer_count = 0
        self._failed_buffer: tuple[str, bool] | None = None  # Its name, and whether its paste was requested.

    def capture_pane(self) -> PaneCapture:
        """Return the pane's content. Raise `PaneNotFoundError` unless the server, the id and the tty all match."""
        target = self.target
        capture_command = f"capture-pane -p -e -t {target.pane_id}"
        history_command = f"{capture_command} -S -{HISTORY_ROW_COUNT}"
        lines = self._run_commands(
            ["display-message", "-p", "-t", target.pane_id, _PANE_FORMAT],
            ["if-shell", "-F", "-t", target.pane_id, "#{alternate_on}", capture_command, history_command],
        )
        fields = lines[0].split(" ", 11) if lines else []
        # tmux can exit 0 for a pane that does not exist.
        if len(fields) < 12 or fields[:3] != [str(target.server_pid), target.pane_id, target.tty]:
            raise PaneNotFoundError("the pane no longer exists")
        height, row, column, history_size, width, client_count = map(int, fields[4:10])
        text, cursor = "\n".join(lines[1:]), (min(history_size, HISTORY_ROW_COUNT) + row, column)
        return PaneCapture(
            text, cursor, height, width, client_count > 0, fields[11], fields[10] == "attached", fields[3]
        )

    def list_client_ttys(self) -> list[str]:
        """Return the devices of the terminals that are attached to the pane's tmux session."""
        return self._run_commands(["list-clients", "-t", self.target.pane_id, "-F", "#{client_tty}"])

    def send_keys(self, keys: str) -> None:
        """Paste the bytes `keys` from a buffer, which unlike send-keys bypasses copy mode and synchronized panes.

        Filling the buffer and pasting it are separate calls, so that `revoke_failed_keys` can tell which one failed.
        """
        self._buffer_count += 1
        buffer = f"claude-restarter-{os.getpid()}-{self._buffer_count}"
        self._failed_buffer = buffer, False
        paste_command = ["paste-buffer", "-d", "-r", *self._verbatim_flags, "-b", buffer, "-t", self.target.pane_id]
        self._run_commands(["set-buffer", "-b", buffer, "--", keys])
        self._failed_buffer = buffer, True
        self._run_commands(paste_command)
        self._failed_buffer = None

    def revoke_failed_keys(self) -> bool:
        """Return whether the last `send_keys` failed without delivering its keys, and ensure that they never arrive.

        A paste deletes its buffer. So a buffer that still exists was not pasted, and once it is deleted it cannot be.
        """
        if self._failed_buffer is None:
            return False
        buffer, is_paste_requested = self._failed_buffer
        exists = buffer in self._run_commands(["list-buffers", "-F", "#{buffer_name}"])
        if exists:
            self._run_commands(["delete-buffer", "-b", buffer])
        self._failed_buffer = None
        return exists or not is_paste_requested

    def set_status(self, variants: list[str], is_visible: bool) -> None:
        """Set the status options to `variants`, or unset them. In a private server, also show or hide the line."""
        visibility_command = ["set-option", "-t", self.target.pane_id, "status", "on" if is_visible else "off"]
        self._run_commands(*self._build_status_commands(variants), *[visibility_command] * self.target.is_private)

    def build_status_argv(self, variants: list[str]) -> list[str]:
        """Return the command line with which another process sets the status options to `variants`."""
        program = shutil.which(self._program) or self._program
        arguments = [argument for command in self._build_status_commands(variants) for argument in (*command, ";")]
        return [program, "-u", "-S", self.target.socket_path, *arguments[:-1]]

    def _build_status_commands(self, variants: list[str]) -> list[list[str]]:
        """`tmux.conf` shows the first option that fits each terminal, so a resize needs no monitor."""
        commands = []
        for index, name in enumerate(STATUS_OPTIONS if self.target.is_private else STATUS_OPTIONS[:1]):
            arguments = [name, variants[min(index, len(variants) - 1)].replace("#", "##")] if variants else ["-u", name]
            commands.append(["set-option", "-p", "-t", self.target.pane_id, *arguments])
        return commands

    def _run_commands(self, *commands: list[str]) -> list[str]:
        """Run `commands`, allowing for a socket that was deleted and a tmux that was upgraded during a long wait."""
        server.restore_socket(self.target.socket_path, self.target.server_pid)
        try:
            return run_commands(self._program, self.target.socket_path, commands)
        except TmuxError:
            self._program = server.find_client_program(self.target.server_pid, self.target.tmux_path)
            raise

    @cached_property
    def _verbatim_flags(self) -> list[str]:
        """After 3.6, tmux escapes control characters in a paste unless it is given -S."""
        usage = "".join(self._run_commands(["list-commands", "paste-buffer"]))
        return ["-S"] if "S" in usage.partition("[-")[2].partition("]")[0] else []


class StatusLine:
    """The line below Claude Code. If this process dies while it shows a text, `dead_variants` replaces that."""

    def __init__(self, pane: Pane, dead_variants: list[str]) -> None:
        self._pane, self._dead_variants = pane, dead_variants
        self._displayed: tuple[list[str], bool] | None = None
        self._death_pipe: ParentDeathPipe | None = None

    def show_text(self, variants: list[str], pane_height: int) -> None:
        """Show the first of `variants` that fits, or hide the line if there is none."""
        expected = variants, bool(variants) and pane_height >= MIN_HEIGHT_FOR_STATUS
        if expected == self._displayed:
            return
        with suppress(TmuxError, OSError):
            if variants and not self._death_pipe:
                self._death_pipe = ParentDeathPipe(self._pane.build_status_argv(self._dead_variants))
            self._pane.set_status(*expected)
            self._displayed = expected
        if self._death_pipe and not variants:
            self._death_pipe.close_pipe()
            self._death_pipe = None
