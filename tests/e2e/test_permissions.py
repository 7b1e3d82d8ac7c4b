"""End-to-end tests: a restarted conversation never has wider permissions than the original."""

import json
import shutil
from pathlib import Path

import psutil
import pytest
from e2e.scripted_api import (
    USAGE_LIMIT,
    build_tool_call,
    build_touch_call,
    interrupt_waiting_run,
    resume_run,
    use_scripted_api,
)

from support.sandbox import TASK, find_oldest_mod_claude

STORE_FIXTURES = Path(__file__).parents[1] / "store"
DENY_SETTINGS = {"permissions": {"deny": ["Bash(touch *)"]}}
BLOCKING_HOOK_SETTINGS = json.dumps({"hooks": {"PreToolUse": [{"hooks": [{"type": "command", "command": "exit 2"}]}]}})
FORBIDDEN_CALL_STEPS = (USAGE_LIMIT, build_touch_call("forbidden"))


def was_tool_call_denied(sandbox):
    """Return whether the model requested every scripted tool call and the forbidden one had no effect."""
    return not sandbox.api.steps and not (sandbox.project / "forbidden").exists()


def init_git_repository(sandbox):
    sandbox.run_command("git", "init", "-q")
    sandbox.run_command(
        "git", "-c", "user.name=a", "-c", "user.email=a@b", "commit", "-q", "--allow-empty", "-m", "first"
    )


def test_inline_deny_rule_survives_resume_and_overrides_allow_setting(sandbox):
    sandbox.write_claude_settings(permissions={"allow": ["Bash"]})
    use_scripted_api(sandbox, *FORBIDDEN_CALL_STEPS, limit_seconds=7200)
    interrupt_waiting_run(sandbox, "--settings", json.dumps(DENY_SETTINGS | {"env": {"KEY": "made-up-secret"}}))
    assert "made-up-secret" not in str(sandbox.read_records())
    assert resume_run(sandbox) == "All done.\n"
    assert was_tool_call_denied(sandbox)


def test_resume_requires_restriction_that_was_not_stored(sandbox):
    use_scripted_api(sandbox, *FORBIDDEN_CALL_STEPS, limit_seconds=7200)
    interrupt_waiting_run(sandbox, "--allowedTools", "Bash", "--settings", BLOCKING_HOOK_SETTINGS)
    assert "-- --settings VALUE" in sandbox.run_cli("resume", "--yes", expected_exit_code=1).stderr
    assert (
        "only Claude Code's flags" in sandbox.run_cli("resume", "--yes", "--", "a prompt", expected_exit_code=2).stderr
    )
    assert resume_run(sandbox, "--", "--settings", BLOCKING_HOOK_SETTINGS) == "All done.\n"
    assert was_tool_call_denied(sandbox)


@pytest.mark.parametrize("flag", ["--append-system-prompt", "--system-prompt"])
def test_system_prompt_is_restored_from_transcript(sandbox, flag):
    use_scripted_api(sandbox, USAGE_LIMIT, limit_seconds=7200)
    interrupt_waiting_run(sandbox, flag, "Never deploy.")
    assert "Never deploy" not in str(sandbox.read_records())
    assert "Not kept" not in sandbox.run_cli("resume", input="n\n", expected_exit_code=1).stderr
    sandbox.write_executable(
        "claude", f'#!/bin/sh\necho "$@" >arguments\nexec {(sandbox.bin_directory / "claude").resolve()} "$@"\n'
    )
    resume_run(sandbox)
    assert f"{flag} Never deploy. " in (sandbox.project / "arguments").read_text()


def test_resume_restores_or_requires_restricting_environment_variables(sandbox):
    use_scripted_api(sandbox, *FORBIDDEN_CALL_STEPS, limit_seconds=7200)
    sandbox.write_claude_settings(permissions={"allow": ["Bash"]})
    sandbox.env |= {"CLAUDE_CODE_RESTRICTED": "1", "CLAUDE_CODE_SHELL_PREFIX": "env"}
    interrupt_waiting_run(sandbox)
    del sandbox.env["CLAUDE_CODE_RESTRICTED"], sandbox.env["CLAUDE_CODE_SHELL_PREFIX"]
    assert "CLAUDE_CODE_SHELL_PREFIX restricted" in sandbox.run_cli("resume", "--yes", expected_exit_code=1).stderr
    sandbox.env["CLAUDE_CODE_SHELL_PREFIX"] = "env"
    resume_run(sandbox)
    assert was_tool_call_denied(sandbox)


def test_resume_requires_worktree_and_plugin_directory(sandbox):
    init_git_repository(sandbox)
    use_scripted_api(sandbox, USAGE_LIMIT, build_touch_call("created"), limit_seconds=7200)
    (sandbox.project / "plugin").mkdir()
    interrupt_waiting_run(sandbox, "--worktree", "tree", "--plugin-dir", "plugin", "--allowedTools", "Bash")
    worktree = sandbox.project / ".claude/worktrees/tree"
    for path in (worktree, sandbox.project / "plugin"):
        shutil.move(path, sandbox.home / "moved")
        assert f"{path}" in sandbox.run_cli("resume", "--yes", expected_exit_code=1, cwd="/").stderr
        shutil.move(sandbox.home / "moved", path)
    resume_run(sandbox)
    assert (worktree / "created").exists()


def test_retry_fails_when_worktree_was_deleted(installed_sandbox):
    init_git_repository(installed_sandbox)
    api = use_scripted_api(installed_sandbox, *FORBIDDEN_CALL_STEPS, limit_seconds=7200)
    process = installed_sandbox.start_shell("claude -p work --worktree tree --allowedTools Bash")
    installed_sandbox.wait_for_state("waiting")
    shutil.rmtree(installed_sandbox.project / ".claude/worktrees/tree")
    installed_sandbox.run_cli("now")
    assert "worktrees/tree no longer exists" in process.communicate(timeout=60)[1]
    assert (process.returncode, api.accepted_requests) == (1, [])


def test_retry_keeps_permission_mode_when_default_changes(installed_sandbox):
    use_scripted_api(installed_sandbox, *FORBIDDEN_CALL_STEPS, limit_seconds=7200)
    process = installed_sandbox.start_shell("claude -p work")
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.write_claude_settings(permissions={"defaultMode": "acceptEdits"})
    installed_sandbox.run_cli("now")
    assert process.communicate(timeout=60)[0] == "All done.\n"
    assert was_tool_call_denied(installed_sandbox)


def test_retry_keeps_tool_rules_of_slash_command(installed_sandbox):
    installed_sandbox.write_file(
        ".claude/commands/tidy.md", "---\nallowed-tools: Write\ndisallowed-tools: Bash\n---\nTidy up."
    )
    write_call = build_tool_call("Write", file_path=str(installed_sandbox.project / "allowed"), content="")
    use_scripted_api(installed_sandbox, USAGE_LIMIT, write_call, *FORBIDDEN_CALL_STEPS)
    assert installed_sandbox.run_shell("claude -p /tidy --allowedTools Bash").stdout == "All done.\n"
    assert was_tool_call_denied(installed_sandbox) and (installed_sandbox.project / "allowed").exists()


@pytest.mark.parametrize("kind", ["command", "skill"])
def test_retry_keeps_deny_rules_that_older_claude_code_does_not_record(sandbox, kind):
    (sandbox.bin_directory / "claude").unlink()
    (sandbox.bin_directory / "claude").symlink_to(find_oldest_mod_claude())
    path = ".claude/commands/tidy.md" if kind == "command" else "project/.claude/skills/tidy/SKILL.md"
    sandbox.write_file(path, "---\ndescription: Tidies\ndisallowed-tools: Bash\n---\nTidy up.")
    sandbox.write_file(".claude/commands/other.md", "---\ndisallowed-tools: Write\n---\nNot run.")
    task, first_steps = ("/tidy", []) if kind == "command" else ("work", [build_tool_call("Skill", skill="tidy")])
    write_call = build_tool_call("Write", file_path=str(sandbox.project / "allowed"), content="")
    use_scripted_api(sandbox, *first_steps, USAGE_LIMIT, write_call, *FORBIDDEN_CALL_STEPS)
    sandbox.run_cli("run", task, "--", "--allowedTools", "Bash", "Write", "Skill", "--disallowedTools", "WebFetch")
    assert was_tool_call_denied(sandbox) and (sandbox.project / "allowed").exists()


def test_slash_command_rules_survive_crash_and_expire_with_their_turn(sandbox):
    rules = "allowed-tools: Write\ndisallowed-tools: Bash\nmodel: haiku"
    sandbox.write_file(".claude/commands/tidy.md", f"---\n{rules}\n---\nTidy up.")
    first_write, second_write = (
        build_tool_call("Write", file_path=str(sandbox.project / name), content="") for name in ("first", "second")
    )
    api = use_scripted_api(
        sandbox,
        USAGE_LIMIT,
        USAGE_LIMIT,
        first_write,
        build_touch_call("forbidden"),
        "Tidy.",
        second_write,
        build_touch_call("allowed"),
        limit_seconds=7200,
    )
    flags = ["--allowedTools", "Bash", "--model", "sonnet", "--permission-mode", "default"]
    sandbox.start_process("claude-restarter", "run", "/tidy", "--", *flags)
    sandbox.wait_for_state("waiting")
    sandbox.run_cli("now")
    # After a second limit, the transcript records of the latest attempt no longer contain the rules.
    sandbox.wait_for_log("still stopped")
    sandbox.run_cli("then", "and more")
    sandbox.kill_processes()
    assert resume_run(sandbox) == "Tidy.\nAll done.\n"
    assert {path.name for path in sandbox.project.iterdir()} == {"first", "allowed"}
    assert ["haiku" in request["model"] for request in api.accepted_requests] == [True] * 3 + [False] * 3


def test_resume_rejects_format_1_record_with_dropped_flag(sandbox):
    use_scripted_api(sandbox, *FORBIDDEN_CALL_STEPS, limit_seconds=7200)
    interrupt_waiting_run(sandbox, "--allowedTools", "Bash")
    (record,) = sandbox.read_records()
    old_record = json.loads((STORE_FIXTURES / "record-format-1.json").read_text())
    old_record |= {key: record[key] for key in ("id", "cwd", "pid", "config_dir", "started_at")}
    old_record |= {"program": record["restart"]["program"], "conversation": record["conversation_id"], "pane": None}
    old_record |= {"flags": ["-p", "--max-turns", "9"], "dropped_flags": ["--tools"]}
    old_record["run"] = {"config": None, "overrides": {}, "progress_file": None, "progress_written": 0}
    sandbox.replace_with_legacy_record(old_record)
    assert "-- --tools VALUE" in sandbox.run_cli("resume", "--yes", expected_exit_code=1).stderr
    assert (
        "-- --max-turns VALUE" in sandbox.run_cli("resume", "--yes", "--", "--tools", "", expected_exit_code=1).stderr
    )


def test_plan_mode_entered_by_model_is_restored_from_long_transcript(installed_sandbox):
    use_scripted_api(installed_sandbox, build_tool_call("EnterPlanMode"), USAGE_LIMIT, limit_seconds=7200)
    installed_sandbox.start_claude("--permission-mode", "acceptEdits").submit_prompt(TASK)
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.kill_processes()
    installed_sandbox.write_file(
        "project/.claude/settings.json", json.dumps({"permissions": {"defaultMode": "acceptEdits"}})
    )
    transcript = next(installed_sandbox.home.glob(".claude/projects/*/*.jsonl"))
    with transcript.open("a") as file:
        file.write(f"{json.dumps({'type': 'filler', 'text': 'x' * 999})}\n" * 5000)
    terminal = installed_sandbox.open_terminal()
    terminal.send_line("claude-restarter resume --yes")
    terminal.wait_for_text("plan mode on")


def resume_after_reboot(sandbox):
    sandbox.kill_processes()
    terminal = sandbox.open_terminal()
    terminal.send_line("cd / && claude-restarter resume --yes")
    return terminal


def test_permission_mode_selected_while_waiting_is_restored(installed_sandbox):
    terminal = installed_sandbox.start_limited_claude("--permission-mode", "acceptEdits")
    terminal.send_keys("\x1b[Z")
    terminal.wait_for_text("plan mode on")
    installed_sandbox.wait_until(
        lambda: (installed_sandbox.read_records()[0]["restart"]["mode"] or {}).get("name") == "plan", timeout_seconds=30
    )
    resume_after_reboot(installed_sandbox).wait_for_text("plan mode on")


def test_worktree_session_keeps_permission_mode_settings_file_and_environment(installed_sandbox):
    init_git_repository(installed_sandbox)
    (installed_sandbox.project / "rules.json").write_text(json.dumps(DENY_SETTINGS))
    installed_sandbox.env["CLAUDE_CODE_DISABLE_CRON"] = "1"
    installed_sandbox.start_limited_claude(
        "--worktree", "tree", "--settings", "rules.json", "--permission-mode", "acceptEdits"
    )
    del installed_sandbox.env["CLAUDE_CODE_DISABLE_CRON"]
    # A monitor that started after the limit menu opened has yet to read the footer.
    installed_sandbox.wait_until(lambda: (installed_sandbox.read_records()[0]["restart"]["mode"] or {}).get("at"))
    terminal = resume_after_reboot(installed_sandbox)
    terminal.wait_for_text("accept edits on")
    (record,) = installed_sandbox.wait_until(
        lambda: [record for record in installed_sandbox.read_records() if record["cwd"].endswith("/tree")]
    )
    process = psutil.Process(record["pid"])
    assert str(installed_sandbox.project / "rules.json") in process.cmdline()
    assert process.environ()["CLAUDE_CODE_DISABLE_CRON"] == "1"
