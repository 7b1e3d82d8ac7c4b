"""A session survives the deletion of its socket directory, and the replacement of the tmux executable."""

import os
import shutil
import signal
import sys

import pytest

from claude_restarter.tmux import server
from support.sandbox import SHELL_PROMPT

FAKE_CLAUDE = """\
import os, signal, subprocess, sys
print("listening")
for line in sys.stdin:
    if line == "stop\\n":
        os.kill(0, signal.SIGTSTP)
    elif line == "exit\\n":
        sys.exit("last words")
    else:
        subprocess.run(line, shell=True)
"""
# Fails as a client does whose version differs from the server's.
INCOMPATIBLE_TMUX = (
    '#!/bin/sh\ncase "$*" in *-V) echo tmux 99.0 ;; *) echo server exited unexpectedly >&2; exit 1 ;; esac\n'
)


class RunningSession:
    """A session whose monitor is suspended, so that it cannot restore the socket."""

    def __init__(self, sandbox):
        self.sandbox, self.terminal = sandbox, sandbox.open_terminal()
        (sandbox.root / "tmux-bin").mkdir()
        self.tmux_path = shutil.copy(sandbox.bin_directory / "tmux", str(sandbox.root / "tmux-bin"))
        sandbox.write_executable("claude", FAKE_CLAUDE)
        self.terminal.send_line(f"PATH={sandbox.root}/tmux-bin:$PATH claude; echo status=$?")
        sandbox.wait_for_state("watching")
        self.socket = next(sandbox.root.glob("claude-restarter-*/tmux"))
        self.server_pid = int(sandbox.run_command("tmux", "-S", self.socket, "display", "-p", "#{pid}").stdout)
        for monitor in sandbox.find_monitors():
            monitor.suspend()

    def delete_socket_directory(self):
        shutil.rmtree(self.socket.parent)

    def upgrade_tmux(self):
        self.sandbox.write_executable("tmux", INCOMPATIBLE_TMUX, self.sandbox.root / "tmux-bin")

    def remove_tmux(self):
        os.unlink(self.tmux_path)

    def attach_from_new_terminal(self, prefix=""):
        self.terminal.close()
        self.terminal = self.sandbox.open_terminal(columns=200)
        self.terminal.send_line(f"{prefix}claude-restarter attach; echo status=$?")


@pytest.fixture
def session(installed_sandbox):
    return RunningSession(installed_sandbox)


# Only Linux gives access to the executable of a running process after its file is replaced.
FAULTS = [
    RunningSession.delete_socket_directory,
    *([RunningSession.upgrade_tmux, RunningSession.remove_tmux] if sys.platform == "linux" else []),
]


@pytest.mark.parametrize("inject_fault", FAULTS)
def test_attach_and_exit_work_after_fault(session, inject_fault):
    inject_fault(session)
    session.attach_from_new_terminal(
        "TERM=no-such-terminal " * (inject_fault is RunningSession.delete_socket_directory)
    )
    session.terminal.wait_for_text("listening")
    session.terminal.send_line("exit")
    session.terminal.wait_for_text("last words status=1")


@pytest.mark.parametrize("inject_fault", FAULTS)
def test_exit_code_is_reported_after_fault(session, inject_fault):
    inject_fault(session)
    session.terminal.send_line("exit")
    session.terminal.wait_for_text("last words status=1")
    assert server.has_closed_marker(str(session.socket))


@pytest.mark.parametrize("inject_fault", FAULTS)
def test_suspend_and_foreground_work_after_fault(session, inject_fault):
    inject_fault(session)
    session.terminal.send_line("stop")
    session.sandbox.wait_until(lambda: session.terminal.capture_screen().count(SHELL_PROMPT) == 2)
    session.delete_socket_directory()
    session.terminal.send_line("fg")
    session.terminal.wait_for_text_absent(SHELL_PROMPT)
    session.terminal.send_line("expr 6000 + 42")
    session.terminal.wait_for_text("6042")
    assert not session.terminal.has_text(SHELL_PROMPT)


def test_server_in_editor_outlives_terminal_and_exits_with_session(installed_sandbox):
    installed_sandbox.env["TERMINAL_EMULATOR"] = "JetBrains-JediTerm"
    session = RunningSession(installed_sandbox)
    session.attach_from_new_terminal()
    session.terminal.wait_for_text("listening")
    session.terminal.send_line("exit")
    session.terminal.wait_for_text("last words status=1")
    installed_sandbox.wait_until(
        lambda: session.server_pid not in [process.pid for process in installed_sandbox.find_processes()]
    )


def test_attach_suggests_fix_if_no_tmux_client_is_compatible(session):
    session.upgrade_tmux()
    code = "import claude_restarter.tmux.server as t, claude_restarter.__main__ as m"
    macos_cli = session.sandbox.write_executable(
        "attach", f"{code}\nt.find_client_program = lambda _, path: path\nm.main()"
    )
    session.attach_from_new_terminal(f"{macos_cli} attach #")
    session.terminal.wait_for_text(f"back at {session.tmux_path}, and attach again")


def test_attach_detects_that_it_runs_inside_session(session):
    session.terminal.send_line("claude-restarter attach")
    session.terminal.wait_for_text("this is running inside it")


def test_deleted_socket_directory_is_not_an_exit_and_is_restored_with_mode_700(session):
    socket = str(session.socket)
    session.delete_socket_directory()
    assert not server.has_closed_marker(socket)
    server.restore_socket(socket, session.server_pid)
    assert (server.is_listening(socket), server.has_closed_marker(socket)) == (True, False)
    assert session.socket.parent.stat().st_mode & 0o777 == 0o700


def test_socket_is_not_restored_in_world_writable_directory(session):
    session.delete_socket_directory()
    session.socket.parent.mkdir()
    session.socket.parent.chmod(0o777)
    server.restore_socket(str(session.socket), session.server_pid)
    assert not session.socket.exists()


def test_restore_signals_no_other_process(session):
    other_server_pid = int(session.terminal.run_tmux("display", "-p", "#{pid}"))
    unrelated_process = session.sandbox.start_process("sleep", "99")
    session.delete_socket_directory()
    for pid in (other_server_pid, unrelated_process.pid):
        server.restore_socket(str(session.socket), pid)
        assert not session.socket.parent.exists()
    assert server.find_client_program(unrelated_process.pid, session.tmux_path) == session.tmux_path
    unrelated_process.terminate()
    assert unrelated_process.wait() == -signal.SIGTERM


def test_socket_of_user_server_is_restored(sandbox):
    sandbox.run_command("tmux", "-f", os.devnull, "new-session", "-d", "sleep 99")
    socket, server_pid = sandbox.run_command("tmux", "display", "-p", "#{socket_path} #{pid}").stdout.split()
    shutil.rmtree(os.path.dirname(socket))
    server.restore_socket(socket, int(server_pid))
    assert sandbox.run_command("tmux", "has-session").returncode == 0
