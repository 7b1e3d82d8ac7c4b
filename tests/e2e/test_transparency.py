"""End-to-end tests: the wrapped `claude` behaves like the unwrapped one."""

import json
import socket

import pytest

from support.sandbox import SHELL_PROMPT


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_key_sequences_job_control_and_exit_work_in_each_shell(sandbox, shell):
    sandbox.run_cli("install", "--shell", shell)
    terminal = sandbox.start_claude(shell=shell)
    sandbox.wait_for_state("watching")
    terminal.send_keys("\x1a")
    terminal.wait_for_text("Claude Code is suspended")
    sandbox.wait_until(lambda: terminal.capture_screen().rstrip().endswith(SHELL_PROMPT))
    terminal.send_line("expr 6000 + 42")
    terminal.wait_for_text("6042")
    terminal.send_line("fg")
    terminal.wait_for_text("────\n❯")
    for keys in ("ac", "\x02", "b", "\x05", "\x1b[13;2u", "\x1b[200~two\rthree\x1b[201~", "\r"):
        terminal.send_keys(keys)
    assert sandbox.wait_until(lambda: sandbox.api.messages)[0].text == "abc\ntwo\nthree"
    terminal.wait_for_text("All done")
    terminal.submit_prompt("/exit")
    terminal.wait_for_text("claude --resume")
    sandbox.wait_until(lambda: terminal.capture_screen().rstrip().endswith(SHELL_PROMPT))
    sandbox.wait_until(lambda: len(sandbox.find_processes()) == 2)  # The terminal's tmux server and its shell.
    assert list(sandbox.root.glob("claude-restarter-*")) == []
    assert sandbox.list_sessions() == []


def test_startup_error_remains_on_screen(installed_sandbox):
    terminal = installed_sandbox.open_terminal()
    terminal.send_line("claude --no-such-flag; echo status=$?")
    terminal.wait_for_text("unknown option '--no-such-flag' status=1")


def test_session_with_piped_prompt_is_monitored_and_accepts_keyboard_input(installed_sandbox):
    terminal = installed_sandbox.open_terminal()
    terminal.send_line("echo piped | claude")
    terminal.wait_for_text("All done")
    installed_sandbox.wait_for_state("watching")
    terminal.submit_prompt("typed")
    installed_sandbox.wait_until(
        lambda: [message.text for message in installed_sandbox.api.messages] == ["piped", "typed"]
    )


def test_tmux_commands_from_claude_code_use_default_server(installed_sandbox):
    def build_command(name):
        return f"{installed_sandbox.bin_directory}/tmux new-session -d -s {name} sleep 99; env >~/env-{name}"

    hook = {"type": "command", "command": build_command("hook")}
    installed_sandbox.write_claude_settings(
        hooks={"Stop": [{"hooks": [hook]}]}, statusLine=hook | {"command": build_command("status")}
    )
    terminal = installed_sandbox.start_claude("hello")
    terminal.wait_for_text("All done")
    terminal.send_keys("!")
    terminal.send_keys(build_command("bang"))
    terminal.send_keys("\r")
    installed_sandbox.wait_until(
        lambda: installed_sandbox.run_command("tmux", "ls", "-F", "#S").stdout.split() == ["bang", "hook", "status"]
    )
    terminal.send_keys("!")
    terminal.send_keys("tmux kill-server; expr 6000 + 42")
    terminal.send_keys("\r")
    terminal.wait_for_text("6042")
    installed_sandbox.wait_for_state("watching")
    for name in ("bang", "hook", "status"):
        environment_text = (installed_sandbox.home / f"env-{name}").read_text()
        assert (
            "CLAUDE_RESTARTER" not in environment_text
            and f"{installed_sandbox.root}/claude-restarter-" not in environment_text
        )


def test_ide_command_finds_parent_editor(installed_sandbox):
    """The shell's process acts as the parent editor. A second editor has the same workspace directory open."""
    terminal = installed_sandbox.open_terminal()
    other_editor = installed_sandbox.start_process("sleep", "99")
    editor_pids = {"OurEditor": int(terminal.run_tmux("display", "-p", "#{pane_pid}")), "OtherEditor": other_editor.pid}
    with (
        socket.create_server(("127.0.0.1", 0)) as parent_server,
        socket.create_server(("127.0.0.1", 0)) as other_server,
    ):
        terminal.send_line("TERM_PROGRAM=vscode CLAUDE_CODE_AUTO_CONNECT_IDE=false claude")
        terminal.wait_for_text("────\n❯")
        installed_sandbox.wait_for_state("watching")
        for (name, pid), server in zip(editor_pids.items(), (parent_server, other_server), strict=True):
            lock = {
                "pid": pid,
                "workspaceFolders": [str(installed_sandbox.project)],
                "ideName": name,
                "transport": "ws",
            }
            installed_sandbox.write_file(f".claude/ide/{server.getsockname()[1]}.lock", json.dumps(lock))
        terminal.submit_prompt("/ide")
        terminal.wait_for_text("OurEditor")
        assert not terminal.has_text("OtherEditor")


def test_detached_idle_session_exits_unless_it_has_draft(installed_sandbox):
    installed_sandbox.write_config(detachedIdleHours=3 / 3600)
    idle_terminal, draft_terminal = installed_sandbox.start_claude(), installed_sandbox.start_claude()
    idle_terminal.submit_prompt("hello")
    idle_terminal.wait_for_text("All done")
    draft_terminal.send_keys("half a thought")
    draft_terminal.wait_for_text("half a thought")
    draft_terminal.close()
    idle_terminal.close()
    installed_sandbox.wait_for_log("to continue, run `claude --resume ")
    installed_sandbox.wait_until(lambda: len(installed_sandbox.read_records()) == 1)
    terminal = installed_sandbox.open_terminal()
    terminal.send_line("claude-restarter attach")
    terminal.wait_for_text("half a thought")
