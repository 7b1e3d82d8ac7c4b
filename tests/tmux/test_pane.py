import time
from copy import replace

import pytest

from claude_restarter.tmux import PaneTarget
from claude_restarter.tmux.pane import Pane, PaneNotFoundError, TmuxError


def build_target(terminal):
    server_pid, tty = terminal.run_tmux("display-message", "-p", "#{pid} #{pane_tty}").split()
    return PaneTarget(
        str(terminal.sandbox.bin_directory / "tmux"), str(terminal.socket), int(server_pid), "%0", tty, False
    )


def test_same_pane_id_in_another_server_is_rejected(sandbox):
    first, second = build_target(sandbox.open_terminal()), build_target(sandbox.open_terminal())
    assert "ready>" in Pane(first).capture_pane().text
    with pytest.raises(PaneNotFoundError):
        Pane(replace(first, socket_path=second.socket_path)).capture_pane()
    with pytest.raises(TmuxError):
        Pane(replace(first, pane_id="%9")).capture_pane()


def test_keys_and_status_text_are_not_interpreted(sandbox):
    terminal = sandbox.open_terminal()
    terminal.send_line("cat >received")
    pane, text = Pane(build_target(terminal)), "-n '#(touch ran)' #{pid} $(x) \\;"
    pane.send_keys(text)
    pane.send_keys("\n")
    pane.set_status(text, is_visible=True)
    terminal.run_tmux("display-message", "-p", "#{E:@claude-restarter}")
    sandbox.wait_until(lambda: (sandbox.project / "received").read_text() == f"{text}\n")
    time.sleep(0.5)
    assert not (sandbox.project / "ran").exists()


@pytest.mark.parametrize(
    ("failing_command", "runs_first", "expected_undelivered"),
    [
        ("set-buffer", False, True),
        ("set-buffer", True, True),
        ("paste-buffer", False, True),
        ("paste-buffer", True, False),
    ],
)
def test_failed_send_is_known_to_be_delivered_or_revoked(sandbox, failing_command, runs_first, expected_undelivered):
    terminal = sandbox.open_terminal()
    terminal.send_line("cat >received")
    tmux = sandbox.bin_directory / "tmux"
    failure = f'{tmux} "$@"; exit 1' if runs_first else "exit 1"
    source = f'#!/bin/sh\ncase "$*" in *"-u {failing_command}"*) {failure};; esac\nexec {tmux} "$@"\n'
    pane = Pane(replace(build_target(terminal), tmux_path=str(sandbox.write_executable("failing-tmux", source))))
    with pytest.raises(TmuxError):
        pane.send_keys("key")
    assert (pane.revoke_failed_keys(), pane.revoke_failed_keys()) == (expected_undelivered, False)
    terminal.send_line("end")
    sandbox.wait_until(
        lambda: (sandbox.project / "received").read_text() == ("end\n" if expected_undelivered else "keyend\n")
    )
    assert terminal.run_tmux("list-buffers") == ""
