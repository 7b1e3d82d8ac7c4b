"""The exact bytes that pass between the user's terminal and a program in the private tmux server."""

import fcntl
import json
import os
import select
import struct
import termios
import time

import pytest

FAKE_CLAUDE = r"""
import os, threading, tty
tty.setraw(0)
os.write(1, b"".join(b"line %d\r\n" % n for n in range(5000)))
os.write(1, b"\x1b[?2004h\x1b[?1004h\x1b]0;my title\x07\x1b[38;2;1;2;3mcolour\x1b[0m\r\n")
os.write(1, b"\x1b]52;c;Y29waWVk\x07\x1bPtmux;\x1b\x1b]9;notice\x07\x1b\\")
link = "http://x.example/" if os.environ.get("FORCE_HYPERLINK") == "0" else "\x1b]8;;http://x.example/\x07a\x1b]8;;\x07"
os.write(1, link.encode() + b"\r\nlistening\r\n")
with open("keys", "ab", 0) as file:
    while (keys := os.read(0, 1024)) != b"Q":
        file.write(keys)
        if keys == b"N":
            os.write(1, b"\x1b]0;my title\x07\x1b_Gi=31,a=q\x1b\\\x1b]777;notify;a;b\x07\x1b]99;i=1;bare\x1b\\")
"""


class RawTerminal:
    def __init__(self, sandbox):
        self.sandbox, self.output = sandbox, b""
        self.master_fd, slave_fd = os.openpty()
        fcntl.ioctl(slave_fd, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        self.shell = sandbox.start_process(
            "bash", "-i", start_new_session=False, preexec_fn=lambda: os.login_tty(slave_fd)
        )
        os.close(slave_fd)

    def read_output(self):
        while select.select([self.master_fd], [], [], 0.05)[0]:
            self.output += os.read(self.master_fd, 1 << 16)
        return self.output

    def wait_for_text(self, expected_output):
        self.sandbox.wait_until(lambda: expected_output in self.read_output(), 20)

    def send_keys(self, keys):
        self.output = b""
        os.write(self.master_fd, keys)
        time.sleep(0.15)

    def assert_keys_received(self, keys, expected=None):
        keys_path = self.sandbox.project / "keys"
        keys_path.write_bytes(b"")
        self.send_keys(keys)
        self.sandbox.wait_until(
            lambda: self.read_output() is not None and keys_path.read_bytes().endswith(expected or keys), 10
        )


@pytest.fixture
def terminal(installed_sandbox):
    installed_sandbox.write_executable("claude", FAKE_CLAUDE)
    installed_sandbox.env["COLORTERM"] = "truecolor"
    installed_sandbox.write_file(".tmux.conf", "run-shell 'touch ~/user-config-ran'\n")
    raw_terminal = RawTerminal(installed_sandbox)
    raw_terminal.send_keys(b"claude\r")
    raw_terminal.wait_for_text(b"listening")
    yield raw_terminal
    os.close(raw_terminal.master_fd)


def test_output_sequences_reach_terminal(terminal):
    for expected_output in (
        b"my title\x07",
        b"38;2;1;2;3m",
        b";Y29waWVk",
        b"\x1b]9;notice\x07",
        b"http://x.example/",
        b"\x1b[>4;",
    ):
        terminal.wait_for_text(expected_output)
    terminal.send_keys(b"Q")
    terminal.wait_for_text(b"line 0\r\nline 1\r\n")
    assert not (terminal.sandbox.home / "user-config-ran").exists()


def test_unwrapped_notifications_reach_terminal_once_and_keep_title(terminal):
    terminal.sandbox.wait_for_state("watching")
    terminal.send_keys(b"N")
    terminal.wait_for_text(b"\x1b]99;i=1;bare\x1b\\")
    terminal.sandbox.wait_until(
        lambda: (
            terminal.sandbox.run_command(
                "tmux", "-S", find_private_socket(terminal.sandbox), "display", "-p", "#T"
            ).stdout
            == "my title\n"
        )
    )
    assert terminal.read_output().count(b"\x1b]777;notify;a;b\x07") == 1
    assert b"Gi=31" not in terminal.output


def find_private_socket(sandbox):
    return next(sandbox.root.glob("claude-restarter-*/tmux"))


def test_copied_text_reaches_clip_exe_as_utf_16(installed_sandbox):
    for name in ("pbcopy", "wl-copy", "xclip"):
        installed_sandbox.write_executable(name, "#!/bin/sh\ncat >/dev/null; exit 1\n")
    installed_sandbox.write_executable("clip.exe", "#!/bin/sh\ncat >~/clipboard\n")
    installed_sandbox.write_executable("claude", "#!/bin/sh\necho café 続けて; exec sleep 99\n")
    installed_sandbox.open_terminal().send_line("claude")
    installed_sandbox.wait_for_state("watching")
    tmux_commands = [
        "copy-mode",
        *(f"send-keys -X {command}" for command in ("history-top", "select-line", "copy-pipe")),
    ]
    installed_sandbox.run_command(
        "tmux", "-S", find_private_socket(installed_sandbox), *" ; ".join(tmux_commands).split()
    )
    clipboard_path = installed_sandbox.home / "clipboard"
    assert (
        installed_sandbox.wait_until(lambda: clipboard_path.exists() and clipboard_path.read_bytes()).decode(
            "utf-16-le"
        )
        == "café 続けて"
    )


def test_notifications_of_claude_and_its_hooks_reach_terminal(installed_sandbox):
    """Hooks have no controlling terminal, so they write to Claude Code's terminal by its device path."""
    tty_command = r"printf '\033]1337;RequestAttention=yes\007' >/dev/$(ps -o tty= -p $CLAUDE_PID)"
    json_command = """printf %s '{"terminalSequence": "\\u001b]9;from a hook\\u0007"}'"""
    installed_sandbox.write_claude_settings(
        hooks={"Stop": [{"hooks": [{"type": "command", "command": f"{tty_command}; {json_command}"}]}]}
    )
    claude_config_path = installed_sandbox.home / ".claude.json"
    claude_config_path.write_text(
        json.dumps(json.loads(claude_config_path.read_text()) | {"messageIdleNotifThresholdMs": 500})
    )
    installed_sandbox.env |= {"TERM_PROGRAM": "ghostty", "TERM_PROGRAM_VERSION": "1.2.0", "COLORTERM": "truecolor"}
    raw_terminal = RawTerminal(installed_sandbox)
    raw_terminal.send_keys(b"claude hello\r")
    for expected_output in (
        b"]9;4;3",
        b"]9;from a hook",
        b"]1337;RequestAttention",
        b"]777;notify;Claude Code",
        b"38;2;215;119",
    ):
        raw_terminal.wait_for_text(expected_output)
    assert find_private_socket(installed_sandbox)
    os.close(raw_terminal.master_fd)


def test_keys_reach_program(terminal):
    for keys in (
        b"\x02",
        b"\x1a",
        b"\x13",
        b"\x1b",
        b"\x1b\r",
        b"\n",
        b"\x1b[Z",
        b"\x1b[200~a\rb\x1b[201~",
        "é".encode(),
    ):
        terminal.assert_keys_received(keys)
    for shift_enter in (b"\x1b[13;2u", b"\x1b[27;2;13~"):
        terminal.assert_keys_received(shift_enter, b"\x1b[13;2u")
    terminal.assert_keys_received(b"\x1b[27;2;32~", b" ")
    terminal.assert_keys_received(b"\x1b[H", b"\x1bOH")
    terminal.send_keys(b"\x1b[I")
    terminal.assert_keys_received(b"\x1b[O")
    terminal.assert_keys_received(b"\x1b[I")


def test_wheel_scrolls_drag_copies_and_key_exits_copy_mode(terminal):
    terminal.send_keys(b"\x1b[<64;5;5M" * 101)
    terminal.wait_for_text(b"4680")
    for event in (b"\x1b[<0;1;2M", b"\x1b[<32;3;2M", b"\x1b[<32;4;2M", b"\x1b[<0;4;2m"):
        terminal.send_keys(event)
    terminal.wait_for_text(b";bGlu")  # "lin" in base64, for the clipboard.
    if "3.2" in terminal.sandbox.run_command("tmux", "-V").stdout:
        terminal.send_keys(b"x")  # tmux 3.2 consumes the key that exits copy mode.
    terminal.assert_keys_received(b"x")
    terminal.wait_for_text(b"listening")
