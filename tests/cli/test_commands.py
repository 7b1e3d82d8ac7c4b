"""`message`, `explain`, `ide`, `now`, `cancel` and `run`, and the top-level options."""

import json
import sys
from pathlib import Path

import pytest

from claude_restarter.cli.main import COMMANDS
from support.screens import read_capture


def test_message_sets_validates_and_resets_retry_message(sandbox):
    config_path = sandbox.write_file(".claude-restarter.json", '{"mine": [1], "marginSeconds": 3}')
    assert sandbox.run_cli("message").stdout.startswith("Continue where")
    assert sandbox.run_cli("message", "-- 続けて; $(x)\x1b[2J").stdout == "-- 続けて; $(x)\\x1b[2J\n"
    assert "starts with /" in sandbox.run_cli("message", "/upgrade", expected_exit_code=2).stderr
    sandbox.run_cli("message", "--rest", expected_exit_code=2)
    assert (
        "one message, for all sessions"
        in sandbox.run_cli("message", "3f2a", "run the tests", expected_exit_code=2).stderr
    )
    assert sandbox.run_cli("message", "face", "the music").stdout == "face the music\n"
    sandbox.run_cli("message", "--reset")
    assert json.loads(config_path.read_text()) == {"mine": [1], "marginSeconds": 3}
    config_path.write_text("{\n,")
    assert "line 2" in sandbox.run_cli("message", "go", expected_exit_code=1).stderr
    assert config_path.read_text() == "{\n,"
    config_path.unlink()
    sandbox.run_cli("message", "go")
    assert not config_path.exists() and sandbox.run_cli("message").stdout == "go\n"


def test_message_rejects_session_selector(sandbox):
    record = json.loads((Path(__file__).parents[1] / "store/record-format-2.json").read_text())
    record |= {"cwd": str(sandbox.project), "name": "billing", "pane": None, "pid": 0}
    sandbox.run_cli("install")
    (sandbox.find_state_files("sessions")[0] / f"{record['id']}.json").write_text(json.dumps(record))
    for arguments in (["billing"], ["billing", "continue"], ["project", "go on"], [str(sandbox.project), "go on"]):
        assert "one message, for all sessions" in sandbox.run_cli("message", *arguments, expected_exit_code=2).stderr
    for text in ("billing comes first", "project"):
        assert sandbox.run_cli("message", text).stdout == f"{text}\n"


def test_explain_reports_limit_and_rejects_invalid_input(sandbox):
    sandbox.env |= {"TZ": "America/Chicago", "PYTHONTZPATH": ""}
    screen = read_capture("fullscreen-limit-draft")
    result = json.loads(sandbox.run_cli("explain", "--json", "--at", "2027-01-01T06:15Z", "-", input=screen).stdout)
    assert (result["stop"], result["resets_at"]) == ("limit", "2027-01-01T02:15:00-06:00")
    output = sandbox.run_cli("explain", "-", input=screen).stdout
    assert "stash the draft" in output and "drop the old" not in output
    assert "1 MB" in sandbox.run_cli("explain", "-", input="x" * 1_100_000, expected_exit_code=1).stderr
    assert "--at" in sandbox.run_cli("explain", "--at", "soon", "-", expected_exit_code=2).stderr
    assert "no pane" in sandbox.run_cli("explain", expected_exit_code=1).stderr


def test_ide_install_and_disable_preserve_other_settings(sandbox):
    sandbox.env["CLAUDE_CONFIG_DIR"] = str(sandbox.home / "other")
    settings_path = sandbox.write_file("other/settings.json", '{"model": "opus", "env": {"A": "é"}}')
    command_path = sandbox.home / "other/commands/claude-restarter.md"
    sandbox.run_cli("ide", "install")
    assert json.loads(settings_path.read_text()) == {
        "model": "opus",
        "env": {"A": "é"},
        "autoContinueAtUsageLimit": True,
    }
    assert ": on, in" in (output := sandbox.run_cli("ide", "status").stdout) and ": installed" in output
    sandbox.run_cli("ide", "disable")
    assert (json.loads(settings_path.read_text())["autoContinueAtUsageLimit"], command_path.exists()) == (False, False)
    settings_path.write_text('{"model": "opus",}')
    assert "trailing comma" in sandbox.run_cli("ide", "install", expected_exit_code=1).stderr
    assert (settings_path.read_text(), command_path.exists()) == ('{"model": "opus",}', False)


def test_now_and_cancel_require_id_with_several_sessions(sandbox):
    sandbox.write_executable("claude", "import sys; print('Usage limit reached · resets in 2h'); sys.exit(1)")
    processes = [sandbox.start_process("claude-restarter", "run", "task") for _ in range(3)]
    sandbox.wait_until(lambda: [session["state"] for session in sandbox.list_sessions()] == ["waiting"] * 3)
    first_id, *other_ids = (session["id"] for session in sandbox.list_sessions())
    assert all(session_id in sandbox.run_cli("now", expected_exit_code=1).stderr for session_id in other_ids)
    assert first_id in sandbox.run_cli("cancel", first_id).stdout
    sandbox.wait_for_state("ended", "not resumed")
    sandbox.run_cli("cancel", "--all")
    assert [process.wait(60) for process in processes] == [75] * 3


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["--progress-file", "none.md"], "could not find the progress file"),
        (["task", "--model", "haiku"], "flags go after --"),
        ([], "give a TASK"),
        (["--margin", "nan", "task"], "--margin"),
        (["task", "--", "--model", "haiku", "another"], "the task goes before it"),
    ],
)
def test_run_rejects_invalid_arguments(sandbox, arguments, expected_error):
    assert expected_error in sandbox.run_cli("run", *arguments, expected_exit_code=2).stderr


def test_custom_pattern_triggers_wait_and_cancel_deletes_interrupted_session(sandbox):
    sandbox.write_executable("claude", "import sys; print('Allowance gone, resets in 2h'); sys.exit(1)")
    sandbox.write_config(customPatterns=["allowance gone"])
    sandbox.start_process("claude-restarter", "run", "- a task that is a list")
    session_id = sandbox.wait_for_state("waiting", "custom limit")["id"]
    sandbox.kill_processes()
    sandbox.wait_for_state("interrupted")
    assert "how to reopen one that was interrupted" in sandbox.run_cli("now", session_id, expected_exit_code=1).stderr
    sandbox.run_cli("cancel", session_id)
    assert sandbox.list_sessions() == []


def test_help_version_and_completion_are_printed(sandbox):
    assert all(text in sandbox.run_cli("--help").stdout for text in ("Examples:", "explain"))
    assert sandbox.run_cli("--version").stdout[0].isdigit()
    completion_variables = {
        "_CLAUDE_RESTARTER_COMPLETE": "bash_complete",
        "COMP_WORDS": "claude-restarter ",
        "COMP_CWORD": "1",
    }
    assert sandbox.run_cli(env=sandbox.env | completion_variables).stdout.split() == [
        f"plain,{name}" for name in COMMANDS if name != "slash-then"
    ]


def test_status_imports_no_slow_modules(sandbox):
    imports = sandbox.run_command(sys.executable, "-X", "importtime", "-m", "claude_restarter", "status").stderr
    assert "claude_restarter.cli.selection" in imports
    slow_modules = ("libtmux", "dateutil", "psutil", "filelock", "claude.patterns", "claude.tracking")
    assert not [name for name in slow_modules if name in imports]


@pytest.mark.parametrize("original", [{}, {"autoContinueAtUsageLimit": False}, {"autoContinueAtUsageLimit": True}])
@pytest.mark.parametrize("commands", [["install"], ["install", "install", "disable"]])
def test_uninstall_reverts_ide_install(sandbox, original, commands):
    settings_path = sandbox.write_file("other/settings.json", json.dumps(original | {"model": "opus"}))
    for command in commands:
        sandbox.run_cli("ide", command, env=sandbox.env | {"CLAUDE_CONFIG_DIR": str(settings_path.parent)})
    assert "Would undo" in sandbox.run_cli("uninstall", "--dry-run").stdout
    sandbox.run_cli("uninstall")
    assert json.loads(settings_path.read_text()) == original | {"model": "opus"}
    # `claude plugin list`, which checks the installation, writes Claude Code's own .claude.json and its backup.
    remaining_paths = [path for path in settings_path.parent.rglob("*") if not path.name.startswith(".claude.json")]
    assert [path for path in remaining_paths if path.is_file()] == [settings_path]


def test_uninstall_keeps_setting_that_user_changed(sandbox):
    sandbox.write_file(".claude/settings.json", "{}")
    sandbox.run_cli("ide", "install")
    settings_path = sandbox.write_file(".claude/settings.json", '{"autoContinueAtUsageLimit": false}')
    sandbox.run_cli("uninstall")
    assert settings_path.read_text() == '{"autoContinueAtUsageLimit": false}'


@pytest.mark.parametrize("command", ["now", "cancel"])
def test_empty_session_selector_is_rejected(sandbox, command):
    assert "it is empty" in sandbox.run_cli(command, "", expected_exit_code=2).stderr


def test_then_rejects_invalid_utf8(sandbox):
    assert "not valid UTF-8" in sandbox.run_cli("then", b"caf\xe9 au lait", expected_exit_code=2).stderr


def test_mistyped_command_gets_suggestion(sandbox):
    assert "'status'" in sandbox.run_cli("stauts", expected_exit_code=2).stderr
