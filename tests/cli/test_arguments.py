"""Argument parsing, and the selection of the current project's session when no ID is given."""

import json
from pathlib import Path

import pytest

RECORD_TEMPLATE = json.loads((Path(__file__).parents[1] / "store/record-format-2.json").read_text())
FAKE_LIMITED_CLAUDE = "import sys; print('Usage limit reached · resets in 2h'); sys.exit(1)"
FAKE_RECORDING_CLAUDE = """\
import json, os, sys
json.dump([sys.argv[-1], sys.stdin.read()], open(os.environ["HOME"] + "/task", "w"))
print("done")
"""


def add_interrupted_session(sandbox, session_id, directory, **overrides):
    directory.mkdir(parents=True, exist_ok=True)
    sandbox.run_cli("install", "--print")
    identity = {"id": session_id, "conversation": f"conversation-{session_id}", "cwd": str(directory), "name": None}
    restrictions = {"flags": [], "dropped_flags": [], "variables": {}, "config_dir": None, "run": None, "hook": None}
    record = RECORD_TEMPLATE | identity | restrictions | {"pane": None, "pid": 0} | overrides
    sandbox.write_file(f".claude/projects/project/{record['conversation']}.jsonl", "")
    (sandbox.find_state_files("sessions")[0] / f"{session_id}.json").write_text(json.dumps(record))


def create_repository(directory):
    (directory / ".git").mkdir(parents=True)
    (directory / "docs").mkdir()
    return directory


def list_queued_messages(sandbox):
    return [
        json.loads(data)["text"] for (data,) in sandbox.query_database("SELECT data FROM messages ORDER BY position")
    ]


@pytest.mark.parametrize(
    "text", ["- fix the tests", "--help is wrong", "-s is not needed", "--force=1 is gone", "-\n- b"]
)
def test_text_with_leading_dash_is_not_parsed_as_option(sandbox, text):
    add_interrupted_session(sandbox, "aaaa", sandbox.project)
    sandbox.run_cli("then", text, "--at", "+1h", "second message")
    assert list_queued_messages(sandbox) == [text, "second message"]
    assert sandbox.run_cli("message", text).stdout == f"{text}\n"
    sandbox.write_executable("claude", FAKE_RECORDING_CLAUDE)
    sandbox.run_cli("run", text, "--margin", "1")
    assert json.loads((sandbox.home / "task").read_text())[0] == text


@pytest.mark.parametrize("options", [["--message", "- keep going"], ["--message", "--"], ["--message=- keep going"]])
def test_option_value_with_leading_dash_is_not_parsed_as_task(sandbox, options):
    sandbox.write_executable("claude", FAKE_RECORDING_CLAUDE)
    sandbox.run_cli("run", *options, "fix the tests")
    assert json.loads((sandbox.home / "task").read_text())[0] == "fix the tests"


def test_missing_option_value_is_rejected(sandbox):
    assert "requires an argument" in sandbox.run_cli("run", "the task", "--message", expected_exit_code=2).stderr


def test_dash_argument_reads_stdin(sandbox):
    add_interrupted_session(sandbox, "aaaa", sandbox.project)
    sandbox.run_cli("then", "first step", "-", input="\ufeffline one\r\nline two\r\n")
    assert list_queued_messages(sandbox) == ["first step", "line one\nline two"]
    assert "is empty" in sandbox.run_cli("then", "-", input="\n", expected_exit_code=2).stderr
    assert "longer than" in sandbox.run_cli("then", "-", input="x" * 100_000, expected_exit_code=2).stderr
    assert "not UTF-8" in sandbox.run_cli("then", "-", input="é", encoding="latin-1", expected_exit_code=2).stderr
    assert "only once" in sandbox.run_cli("then", "-", "-", input="a b", expected_exit_code=2).stderr
    assert sandbox.run_cli("message", "-", input="go on\n").stdout == "go on\n"
    sandbox.write_executable("claude", FAKE_RECORDING_CLAUDE)
    sandbox.run_cli("run", "-", input="piped task")
    assert json.loads((sandbox.home / "task").read_text())[1] == "piped task"


def test_then_rejects_arguments_that_would_be_partly_ignored(sandbox):
    add_interrupted_session(sandbox, "aaaa", sandbox.project)
    assert "then 'run the linter'" in sandbox.run_cli("then", "run", "the", "linter", expected_exit_code=2).stderr
    assert (
        "--at" in sandbox.run_cli("then", "--at", "1am", "step a", "--at", "3am", "step b", expected_exit_code=2).stderr
    )
    sandbox.run_cli("then", "deploy", "step b", "step c", "step d")
    assert "none was removed" in sandbox.run_cli("then", "--remove", "1", "--remove", "9", expected_exit_code=1).stderr
    sandbox.run_cli("then", "--remove", "3", "--remove", "1", "--remove", "1")
    assert list_queued_messages(sandbox) == ["step b", "step d"]


def test_then_rejects_session_of_another_repository(sandbox):
    billing, site = (create_repository(sandbox.home / name) for name in ("billing", "site"))
    add_interrupted_session(sandbox, "aaaa", billing)
    sandbox.run_cli("then", "from home", cwd=sandbox.home)
    for arguments in (["deploy it"], ["--clear"]):
        for directory in (site, create_repository(billing / "vendor" / arguments[0])):
            assert "-s" in sandbox.run_cli("then", *arguments, cwd=directory, expected_exit_code=1).stderr
    sandbox.run_cli("then", "-s", "aaaa", "by name", cwd=site)
    assert list_queued_messages(sandbox) == ["from home", "by name"]


def test_then_selects_nearest_session_of_project(sandbox):
    billing = create_repository(sandbox.home / "billing")
    (sandbox.home / ".git").mkdir()  # A dotfiles repository.
    worktree, submodule = sandbox.home / "feature", billing / "library"
    for directory, git_directory in [
        (worktree, billing / ".git/worktrees/feature"),
        (submodule, "../.git/modules/library"),
    ]:
        directory.mkdir()
        (directory / ".git").write_text(f"gitdir: {git_directory}\n")
    sandbox.write_file("billing/.git/worktrees/feature/commondir", "../..\n")
    (sandbox.home / "notes/2027").mkdir(parents=True)
    for session_id, directory in [("aaaa", billing), ("bbbb", sandbox.home / "notes"), ("cccc", sandbox.home)]:
        add_interrupted_session(sandbox, session_id, directory)
    for directory, expected in [
        (billing / "docs", "aaaa"),
        (worktree, "aaaa"),
        (submodule, "aaaa"),
        (sandbox.home / "notes/2027", "bbbb"),
    ]:
        assert f"Queued for {expected}" in sandbox.run_cli("then", "go on", cwd=directory).stdout
    assert "several sessions" in sandbox.run_cli("then", "go on", expected_exit_code=1).stderr
    add_interrupted_session(sandbox, "dddd", billing / "docs")
    assert "Queued for dddd" in sandbox.run_cli("then", "go on", cwd=billing / "docs").stdout


def test_now_and_cancel_select_project_from_subdirectory(sandbox):
    sandbox.write_executable("claude", FAKE_LIMITED_CLAUDE)
    billing, site = (create_repository(sandbox.home / name) for name in ("billing", "site"))
    processes = [
        sandbox.start_process("claude-restarter", "run", "task", cwd=directory) for directory in (billing, site)
    ]
    sandbox.wait_until(lambda: [session["state"] for session in sandbox.list_sessions()] == ["waiting"] * 2)
    site_id = next(session["id"] for session in sandbox.list_sessions() if session["cwd"] == str(site))
    assert site_id in sandbox.run_cli("cancel", cwd=site / "docs").stdout
    assert processes[1].wait(60) == 75
    assert "this project's session is not waiting" in sandbox.run_cli("cancel", cwd=site, expected_exit_code=1).stderr
    scheduled_process = sandbox.start_process("claude-restarter", "run", "--at", "+1h", "task", cwd=site)
    sandbox.wait_until(lambda: [session["state"] for session in sandbox.list_sessions()].count("waiting") == 2)
    sandbox.run_cli("cancel", cwd=site)
    assert (scheduled_process.wait(60), processes[0].poll()) == (75, None)


def test_resume_rejects_session_with_deleted_transcript(sandbox):
    sandbox.write_executable("claude", FAKE_LIMITED_CLAUDE)
    process = sandbox.start_process("claude-restarter", "run", "task")
    sandbox.wait_for_state("waiting")
    process.kill()
    sandbox.wait_for_state("interrupted")
    assert "no longer has its transcript" in sandbox.run_cli("status").stdout
    assert "no longer has its transcript" in sandbox.run_cli("resume", "--all", "--yes", expected_exit_code=1).stderr


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "· claude-restarter resume aaaa\n"),
        ({"program": ""}, "with --resume conversation-aaaa"),
        ({"conversation": None}, "choose it with `claude --resume`"),
        ({"cwd": "/gone"}, "/gone no longer exists"),
        ({"dropped_flags": ["--agents"]}, "resume aaaa -- --agents VALUE"),
        ({"flags": ["--settings", "/gone.json"]}, "resume aaaa -- --settings VALUE"),
        ({"variables": {"CLAUDE_CODE_SHELL_PREFIX": None}}, "CLAUDE_CODE_SHELL_PREFIX restricted Claude"),
    ],
)
def test_status_suggests_resume_only_if_resumable(sandbox, overrides, expected):
    add_interrupted_session(sandbox, "aaaa", sandbox.project, **overrides)
    assert expected in sandbox.run_cli("status").stdout
    error_output = sandbox.run_command("claude-restarter", "resume", "--all", "--yes").stderr if overrides else expected
    assert expected in error_output


def test_clustered_short_options_accept_value(sandbox):
    add_interrupted_session(sandbox, "aaaa", sandbox.project)
    assert sandbox.run_cli("then", "-ls", "aaaa").stdout == "Nothing is queued.\n"


def test_run_fails_without_response(sandbox):
    sandbox.write_executable("claude", "pass")
    assert "without an answer" in sandbox.run_cli("run", "fix the tests", expected_exit_code=1).stderr
    sandbox.run_cli("run", "/clear")
