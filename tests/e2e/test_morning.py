"""End-to-end tests: `report` after a real night, the dashboard in tmux, and the width of the tmux line."""

import json

from e2e.scripted_api import USAGE_LIMIT, build_tool_call, use_scripted_api

from support.sandbox import SHELL_PROMPT, TASK

ANSWER = "I am blocked: which database should I use?"
GIT = "git -c user.name=test -c user.email=test@example.test"


def test_report_shows_exited_session_across_clear(installed_sandbox):
    sandbox = installed_sandbox
    sandbox.run_shell(f"git init -q . && {GIT} commit --allow-empty -m 'Before the night'; sleep 1")
    use_scripted_api(
        sandbox,
        USAGE_LIMIT,
        build_tool_call("Write", file_path=str(sandbox.project / "invoice.py"), content="x"),
        build_tool_call("Bash", command="rm -f precious"),
        build_tool_call("Bash", command=f"{GIT} commit --allow-empty -m 'Split the table'"),
        "Split.",
        ANSWER,
        limit_seconds=7200,
    )
    flags = "--permission-mode", "acceptEdits", "--allowedTools", "Bash", "--disallowedTools", "Bash(rm *)"
    terminal = sandbox.start_claude("-n", "billing", *flags)
    terminal.submit_prompt(TASK)
    sandbox.wait_for_state("waiting")
    sandbox.run_cli("then", "/clear", "set up staging")
    sandbox.run_cli("now")
    sandbox.wait_for_log("finished")
    sandbox.run_shell(f"sleep 1; {GIT} commit --allow-empty -m 'In the morning'")
    terminal.submit_prompt("/exit")
    sandbox.wait_until(lambda: not sandbox.read_records())
    (session,) = json.loads(sandbox.run_cli("report", "--json").stdout)["sessions"]
    assert (session["reason"], session["last_answer"]) == ("finished, and exited", ANSWER)
    assert (session["changed_files"], session["denied_tools"]) == ([str(sandbox.project / "invoice.py")], ["Bash"])
    assert [commit["subject"] for commit in session["commits"]] == ["Split the table"]
    assert "1 exited session; see `claude-restarter report`" in (status := sandbox.run_cli("status").stdout)
    assert " billing finished" in status
    assert b"which database" not in sandbox.find_state_files("state.db")[0].read_bytes()


def test_dashboard_edits_resumes_attaches_and_comes_back(installed_sandbox):
    sandbox = installed_sandbox
    sandbox.start_limited_claude("-n", "billing").close()
    editor = sandbox.write_executable("editor", '#!/bin/sh\necho "added in the editor" >>"$1"\n')
    terminal = sandbox.open_terminal(columns=46)
    terminal.send_line(f"NO_COLOR=1 EDITOR={editor} claude-restarter dashboard")
    terminal.wait_for_text("› waiting billing")
    sandbox.run_cli("then", "open a PR")
    terminal.wait_for_text("1. open a PR")
    terminal.send_keys("e")
    terminal.wait_for_text("2. added in the editor")
    sandbox.api.rejection = None
    terminal.send_keys("n")
    terminal.wait_for_text("› watching billing")
    terminal.wait_for_text("All done.")
    terminal.send_keys("\r")
    terminal.wait_for_text("❯ added in the editor")
    terminal.send_keys("\x1c")
    terminal.wait_for_text("q quit")
    terminal.send_keys("q")
    sandbox.wait_until(lambda: terminal.capture_screen().rstrip().endswith(SHELL_PROMPT))
    assert sandbox.get_accepted_prompts()[1:] == ["open a PR", "added in the editor"]


def test_tmux_line_drops_least_important_part_first(installed_sandbox):
    terminal = installed_sandbox.start_limited_claude()
    installed_sandbox.run_cli("then", "open a PR")
    session_id = installed_sandbox.list_sessions()[0]["id"]
    for columns, expected_end in [(100, f"cancel {session_id}"), (60, "1 queued"), (48, "m)")]:
        terminal.run_tmux("resize-window", "-x", str(columns))
        installed_sandbox.wait_until(lambda end=expected_end: terminal.capture_screen().rstrip().endswith(end))
    terminal.run_tmux("resize-window", "-x", "22")
    installed_sandbox.wait_until(lambda: terminal.capture_screen().rstrip().split("\n")[-1].startswith(" resumes "))


def test_resume_all_shows_progress_on_terminal(installed_sandbox):
    installed_sandbox.start_limited_claude()
    installed_sandbox.kill_processes()
    terminal = installed_sandbox.open_terminal()
    terminal.send_line("claude-restarter resume --all --yes")
    terminal.wait_for_text("0/1")
    terminal.wait_for_text("was reopened")
    assert not terminal.has_text("Resuming")
