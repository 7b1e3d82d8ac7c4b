"""A POSIX script that imitates Claude Code's screen, hits a limit that resets in seconds, and exits by itself."""

import json
import os
import re
import select
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

if sys.platform != "win32":
    import termios
    import tty

_RESET_DELAY_SECONDS = 6
_TIMEOUT_SECONDS = 36
_EXIT_DELAY_SECONDS = 7
_RED, _GREY, _RESET_STYLE = "\x1b[38;5;211m", "\x1b[38;5;246m", "\x1b[0m"
_MENU_ROWS = [
    "  What do you want to do?",
    "",
    "    1. Stop and wait for limit to reset",
    "  ❯ 2. Upgrade your plan",
    "",
    f"  {_GREY}enter to confirm · esc to cancel{_RESET_STYLE}",
]
# A bracketed paste (group 1), another escape sequence, or one key (group 2).
_INPUT_TOKEN = re.compile(r"\x1b\[200~(.*?)\x1b\[201~|\x1b\[[0-?]*[@-~]|(.)", re.DOTALL)


class _FakeSession:
    def __init__(self) -> None:
        self._history_rows = [f"{_GREY}A simulated Claude Code{_RESET_STYLE}", ""]
        self._history_rows += ["❯ migrate the billing tables", "", "● Migrated invoices and customers."]
        self._input_text, self._is_menu_open = "", False
        self._pending_responses = ["Migrated payments and refunds.", "Opened the pull request. All done."]

    def run_input_loop(self) -> bool:
        """Hit the limit, and return whether every message arrived after the reset with no menu row confirmed."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        self._draw_screen()
        time.sleep(1.5)
        banner = f"You've hit your 5-hour limit · resets in {_RESET_DELAY_SECONDS}s"
        self._history_rows.append(f"  ⎿  {_RED}{banner}{_RESET_STYLE}")
        self._is_menu_open, reset_time = True, time.monotonic() + _RESET_DELAY_SECONDS
        while time.monotonic() < deadline:
            self._draw_screen()
            keys = os.read(0, 4096).decode(errors="replace") if select.select([0], [], [], 0.5)[0] else ""
            for pasted_text, key in _INPUT_TOKEN.findall(keys):
                if key == "\x03" or (self._is_menu_open and key == "\r"):
                    return False
                if self._is_menu_open:
                    self._is_menu_open = key != "\x1b"
                elif key == "\r" and self._input_text:
                    if time.monotonic() < reset_time:
                        return False
                    self._submit_input()
                    if not self._pending_responses:
                        time.sleep(_EXIT_DELAY_SECONDS)
                        return True
                else:
                    self._input_text += pasted_text
        return False

    def _submit_input(self) -> None:
        self._history_rows += ["", f"❯ {self._input_text}", "", f"● {self._pending_responses.pop(0)}"]
        self._input_text = ""
        self._draw_screen()
        self._write_reading()

    def _write_reading(self) -> None:
        """Report made-up usage figures, as the mod reports the real ones."""
        now, used_percent = datetime.now(UTC), 42 - 20 * len(self._pending_responses)
        limits = [
            {"kind": kind, "percentUsed": percent, "resetsAt": (now + timedelta(hours=hours)).isoformat()}
            for kind, percent, hours in (("five_hour", used_percent, 5), ("seven_day", 17, 80))
        ]
        reading = {"at": now.timestamp(), "costUsd": 1, "rateLimits": limits}
        batch = {
            "conversationId": "demo",
            "cwd": str(Path.home() / "billing"),
            "environment": {},
            "readings": [reading],
        }
        path = Path.home() / f".claude-restarter/readings/{used_percent}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(batch))

    def _draw_screen(self) -> None:
        column_count = os.get_terminal_size().columns
        border, width = f"{_GREY}{'─' * (column_count - 1)}{_RESET_STYLE}", column_count - 3
        input_rows = [self._input_text[offset : offset + width] for offset in range(0, len(self._input_text), width)]
        input_box = ["❯ " + "\x1b[K\r\n  ".join(input_rows), border]
        rows = [*self._history_rows, "", border, *(_MENU_ROWS if self._is_menu_open else input_box)]
        print("\x1b[H" + "\x1b[K\r\n".join(rows) + "\x1b[K\r\n\x1b[J", end="", flush=True)


def main() -> None:
    """Run the fake session on the terminal, and exit with code 0 if it was resumed correctly."""
    session_file = Path.home() / f".claude/sessions/{os.getpid()}.json"
    session_file.parent.mkdir(parents=True)
    session_file.write_text(json.dumps({"sessionId": "demo", "name": "billing", "startedAt": time.time() * 1000}))
    if sys.platform != "win32":
        terminal_attributes = termios.tcgetattr(0)
        tty.setraw(0)
        try:
            was_resumed = _FakeSession().run_input_loop()
        finally:
            termios.tcsetattr(0, termios.TCSADRAIN, terminal_attributes)
        session_file.unlink()
        sys.exit(not was_resumed)
    raise NotImplementedError("Windows has no pseudo-terminals")


if __name__ == "__main__":
    main()
