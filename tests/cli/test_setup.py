"""`install`, `uninstall`, `doctor` and `demo`."""

import json
import shlex
import shutil
import sys
import time
from pathlib import Path

import pytest

from claude_restarter.install.rc_file import BEGIN_MARKER, END_MARKER
from claude_restarter.system.commands import SITE_DIRECTORY


def test_install_preserves_rc_symlink_mode_and_content(sandbox):
    original = b"# caf\xe9\r\nexport A=1"
    target, link = sandbox.write_file("dotfiles/bashrc", original), sandbox.home / ".bashrc"
    target.chmod(0o640)
    link.unlink()
    link.symlink_to(target)
    assert "+# >>> claude-restarter >>>" in sandbox.run_cli("install", "--dry-run").stdout
    assert target.read_bytes() == original
    sandbox.run_cli("install")
    assert "up to date" in sandbox.run_cli("install").stdout
    assert sandbox.run_command(*sandbox.build_shell_command("echo $A; type -t claude")).stdout == "1\nfunction\n"
    sandbox.run_cli("uninstall")
    assert (link.is_symlink(), target.read_bytes(), target.stat().st_mode & 0o777) == (True, original, 0o640)


def test_install_does_not_modify_read_only_rc_file(sandbox):
    (sandbox.home / ".bashrc").chmod(0o444)
    assert "install --print" in sandbox.run_cli("install", expected_exit_code=1).stderr
    assert "restarter" not in (sandbox.home / ".bashrc").read_text()


def test_install_uses_unexported_zdotdir(sandbox):
    sandbox.write_file(".zshenv", "ZDOTDIR=$HOME/zsh; echo noise\n")
    sandbox.env["SHELL"] = "/bin/zsh"
    sandbox.run_cli("install")
    assert sandbox.run_command("zsh", "-ic", "whence -w claude").stdout.endswith("claude: function\n")


def test_install_offers_to_install_missing_tmux(sandbox):
    sandbox.write_executable(
        "apt-get", f'#!/bin/sh\necho "$@" >>{sandbox.root}/apt-arguments\n', sandbox.root / "minimal-bin"
    )
    sandbox.write_executable("sudo", '#!/bin/sh\nexec "$@"\n', sandbox.root / "minimal-bin")
    terminal = sandbox.open_terminal()
    terminal.send_line(f"PATH={sandbox.root}/minimal-bin {sandbox.bin_directory}/claude-restarter install")
    terminal.wait_for_text("apt-get install -y tmux Run that now?")
    terminal.send_line("y")
    terminal.wait_for_text("Until tmux is there")
    assert (sandbox.root / "apt-arguments").read_text() == "update\ninstall -y tmux\n"


def test_doctor_reports_installation_tmux_and_config_problems(sandbox):
    assert "fix: claude-restarter install" in sandbox.run_cli("doctor", expected_exit_code=1).stdout
    sandbox.run_cli("install")
    output = sandbox.run_cli("doctor").stdout
    assert all(part in output for part in ("Python 3.", "tmux 3.", "Claude Code 2.", "enabled"))
    terminal = sandbox.open_terminal(in_tmux=True)
    terminal.send_line("claude-restarter doctor")
    terminal.wait_for_text("set -s extended-keys on")
    sandbox.write_config(marginSecs=1)
    assert "marginSeconds" in sandbox.run_cli("doctor", expected_exit_code=1).stdout
    assert "marginSeconds" in sandbox.run_cli("status").stdout


def test_demo_without_terminal_leaves_no_files_or_processes(sandbox):
    (sandbox.project / ".git").mkdir()  # The README runs it in a clone.
    initial_paths = set(sandbox.root.rglob("*"))
    output = sandbox.run_cli("demo").stdout
    assert output.count("sent the message") == 1 and "resumed after" in output
    assert "42%" in output and "billing 100%" in output
    assert set(sandbox.root.rglob("*")) == initial_paths
    sandbox.wait_until(lambda: not sandbox.find_processes())


def test_demo_on_terminal_shows_pane(sandbox):
    terminal = sandbox.open_terminal(in_tmux=True)
    terminal.send_line("claude-restarter demo; echo status=$?")
    terminal.wait_for_text("Upgrade your plan")
    terminal.wait_for_text("status=0")
    assert terminal.has_text("Migrated payments")


@pytest.mark.parametrize(
    ("shell", "rc_name"), [("bash", ".bashrc"), ("zsh", ".zshrc"), ("fish", ".config/fish/config.fish")]
)
def test_block_has_two_lines_and_survives_state_directory_deletion(sandbox, shell, rc_name):
    sandbox.env["SHELL"] = shell
    sandbox.run_cli("install")
    block = (sandbox.home / rc_name).read_bytes().partition(BEGIN_MARKER)[2].partition(END_MARKER)[0]
    assert len(block.strip().splitlines()) == 2
    (sessions_directory,) = sandbox.find_state_files("sessions")
    shutil.rmtree(sessions_directory.parent)
    sandbox.run_cli("doctor")
    (sandbox.home / f".claude-restarter/claude.{shell}").unlink()
    assert f"claude.{shell} is missing" in sandbox.run_cli("doctor", expected_exit_code=1).stdout
    assert "Installed" in sandbox.run_cli("install").stdout


def test_block_of_version_1_0_still_starts_monitor(sandbox):
    values = {"PYTHON": sys.executable, "PACKAGES": SITE_DIRECTORY}
    block = (Path(__file__).parents[1] / "store/block-1.0.txt").read_text()
    for name, value in values.items():
        block = block.replace(f"@{name}@", shlex.quote(value))
    rc_path = sandbox.write_file(".bashrc", (sandbox.home / ".bashrc").read_text() + block)
    sandbox.run_cli("doctor")
    sandbox.start_claude()
    sandbox.wait_for_state("watching")
    rc_path.write_text(block.replace(values["PACKAGES"], "/elsewhere"))
    assert "another installation" in sandbox.run_cli("doctor", expected_exit_code=1).stdout


def test_printed_block_needs_no_function_file(sandbox):
    sandbox.write_file(".bashrc", (sandbox.home / ".bashrc").read_text() + sandbox.run_cli("install", "--print").stdout)
    shutil.rmtree(sandbox.home / ".claude-restarter")
    sandbox.run_cli("doctor")
    sandbox.start_claude()
    sandbox.wait_for_state("watching")


def test_uninstalled_marker_is_written_only_after_last_shell(installed_sandbox):
    marker = installed_sandbox.home / ".claude-restarter/uninstalled"
    installed_sandbox.run_cli("install", "--shell", "zsh")
    installed_sandbox.run_cli("uninstall", "--dry-run")
    assert "still installed for zsh" in installed_sandbox.run_cli("uninstall", "--shell", "bash").stdout
    assert sorted(path.name for path in marker.parent.iterdir()) == ["claude.zsh", "mod", "readings"]
    assert "No session is watched" in installed_sandbox.run_cli("uninstall").stdout
    assert list(marker.parent.iterdir()) == [marker]
    installed_sandbox.run_cli("install", "--dry-run")
    assert "uninstalled" in installed_sandbox.run_cli("doctor", expected_exit_code=1).stdout
    installed_sandbox.run_cli("install", "--print")
    assert not marker.exists()


def test_plugin_is_installed_diagnosed_and_removed_without_touching_user_files(sandbox):
    plugin_directory = sandbox.home / ".claude/skills/restarter"
    assert "--no-plugin" in sandbox.run_cli("install").stdout
    assert "resumes panels" in sandbox.run_cli("ide", "status").stdout
    assert "Validation passed" in sandbox.run_command("claude", "plugin", "validate", plugin_directory).stdout
    sandbox.write_claude_settings(disableAllHooks=True)
    assert "disableAllHooks" in sandbox.run_cli("doctor", expected_exit_code=1).stdout
    assert "so panels are not resumed" in sandbox.run_cli("ide", "status").stdout
    for removal_arguments in (["install", "--no-plugin"], ["uninstall"], ["ide", "disable"]):
        sandbox.run_cli("ide", "install")
        sandbox.run_cli(*removal_arguments)
        assert not plugin_directory.exists()
    user_file = sandbox.write_file(".claude/skills/restarter/SKILL.md", "mine")
    assert "of your own" in sandbox.run_cli("install").stderr
    sandbox.run_cli("uninstall")
    assert [path.read_text() for path in plugin_directory.rglob("*")] == [user_file.read_text()] == ["mine"]


def test_status_and_doctor_suggest_update_for_version_without_mods(installed_sandbox):
    installed_sandbox.write_executable("claude", "print('2.1.286 (Claude Code)')")
    pid = installed_sandbox.start_process("sleep", "600").pid
    session = {
        "sessionId": "abcd",
        "cwd": "/",
        "startedAt": time.time() * 1000,
        "entrypoint": "cli",
        "version": "2.1.286",
    }
    installed_sandbox.write_file(f".claude/sessions/{pid}.json", json.dumps(session))
    (listed_session,) = installed_sandbox.list_sessions()
    assert (listed_session["state"], "run claude update" in listed_session["reason"]) == ("unwatched", True)
    output = installed_sandbox.run_cli("doctor").stdout
    assert "need Claude Code 2.1.287" in output and "will not resume session abcd" in output
