"""`report`, and `status` on a terminal, for a made-up night."""

import json
import os
import shutil
import time
from copy import replace
from pathlib import Path

import pytest
from store.fixtures import state_directory

from claude_restarter.monitor import supervisor
from claude_restarter.monitor.report import archive_sessions
from claude_restarter.monitor.views import build_view
from claude_restarter.policy.reasons import SessionState
from claude_restarter.policy.state import Status
from claude_restarter.policy.timeline import Activity
from claude_restarter.store import archive, sessions
from support.night import HOUR, QUESTION, build_session, create_commit, create_night, write_transcript
from support.records import build_answer, build_limit, build_tool_records
from support.sandbox import SHELL_PROMPT

__all__ = ["state_directory"]

HOSTILE_TEXT = "[bold]x[/bold] :smile: \x1b]0;title\x07\x1b[2J\u202e"


@pytest.fixture
def night(state_directory):
    with create_night() as records:
        yield records


def load_report(sandbox, *arguments):
    return {
        each["name"]: each for each in json.loads(sandbox.run_cli("report", "--json", *arguments).stdout)["sessions"]
    }


def archive_session(name, hours_ago, **fields):
    marks = [(hours_ago + 3, Activity.WAITING), (hours_ago + 1, Activity.RESUMED)]
    record = build_session(name[:4], name, Status(), marks, **fields)
    archive_sessions([build_view(record, 0, updated_at=time.time() - hours_ago * HOUR)])
    return record


def test_report_has_each_part_and_puts_what_needs_user_first(sandbox, night):
    sessions = load_report(sandbox)
    billing, directory = sessions["billing"], night["billing"].cwd
    assert list(sessions) == ["shop", "billing", "api", "site"]
    assert billing.keys() >= sandbox.list_sessions()[0].keys()
    assert (billing["last_answer"], billing["denied_tools"], billing["share_percent"]) == (QUESTION, ["Bash"], 50)
    assert billing["changed_files"] == [f"{directory}/db/0007.sql", f"{directory}/invoice.py"]
    assert [commit["subject"] for commit in billing["commits"]] == ["Split the invoice table"]
    assert (billing["waited_seconds"], billing["resumed_seconds"]) == (round(3.6 * HOUR), round(2.3 * HOUR))
    headline, *lines = sandbox.run_cli("report").stdout.splitlines()
    assert "1 finished, 2 need you (1 with a question), 2 in progress, 7h 6m of work after a resume" in headline
    assert all(text in "\n".join(lines) for text in ("claude-restarter now 91c0", "1. if `pytest -q`: open a PR"))


def test_period_and_id_select_sessions(sandbox, night):
    assert list(load_report(sandbox, "--since", "1h")) == ["shop", "api", "site"]
    assert list(load_report(sandbox, "billing")) == ["billing"]
    assert "such as 12h" in sandbox.run_cli("report", "--since", "12", expected_exit_code=2).stderr


def test_exited_session_stays_for_seven_days_and_is_not_in_status(sandbox, state_directory):
    record = archive_session("recent", 30)
    assert "claude-restarter report" not in sandbox.run_cli("status").stdout
    archive_session("older", 6.9 * 24, is_complete=True)
    sandbox.query_database("UPDATE archive SET ended_at = ended_at - 86400 WHERE data LIKE '%older%'")
    assert (load_report(sandbox), sandbox.list_sessions()) == ({}, [])
    assert list(load_report(sandbox, "--since", "30d")) == ["recent"]
    assert f"cd ~/src/recent && claude --resume {record.conversation_id}" in sandbox.run_cli("report", "recent").stdout
    archive.prune_sessions()
    assert sandbox.query_database("SELECT count(*) FROM archive") == [(1,)]


def test_reopened_conversation_is_one_session(sandbox, night):
    archive_session("earlier", 12, conversation_id=night["billing"].conversation_id)
    sessions = load_report(sandbox)
    assert "earlier" not in sessions and sessions["billing"]["waited_seconds"] == round(5.6 * HOUR)


def test_later_work_in_same_conversation_and_directory_is_not_claimed(sandbox, state_directory):
    record, now = archive_session("ended", 2), time.time()
    lines = b""
    for name, at in (("own", now - 2.5 * HOUR), ("later", now - HOUR)):
        lines += build_tool_records(at, "Write", {"file_path": name}) + build_answer(at, name)
        write_transcript(record, lines)
        create_commit(record.cwd, name, at, *["--amend"] * (name == "later"))
    session = load_report(sandbox)["ended"]
    assert (session["changed_files"], session["last_answer"], session["commits"][0]["subject"]) == (
        ["own"],
        "own",
        "own",
    )


def test_crashed_turn_keeps_its_duration_in_archive(sandbox, state_directory):
    record = build_session("c0de", "crashed", Status(SessionState.WORKING), [(3, Activity.RESUMED)])
    write_transcript(record, build_answer(time.time()))
    sessions.save_record(record)
    sandbox.query_database("UPDATE sessions SET updated_at = ?", record.timeline[0].at)
    supervisor.delete_interrupted_sessions(record.conversation_id)
    assert sandbox.read_records() == []
    assert load_report(sandbox)["crashed"]["resumed_seconds"] == pytest.approx(3 * HOUR, abs=30)


def test_missing_parts_are_left_out_and_named(sandbox, night):
    shutil.rmtree(night["api"].cwd)
    shutil.rmtree(Path(night["shop"].cwd) / ".git")
    shutil.rmtree(sandbox.home / ".claude/projects/shop")
    sandbox.hide_program("git")
    notes = {name: " ".join(session["notes"]) for name, session in load_report(sandbox).items()}
    assert "directory no longer exists" in notes["api"] and "git is not installed" in notes["billing"]
    assert "transcript is missing" in notes["shop"] and "no git repository" in notes["shop"]


def test_foreign_text_is_shown_as_text_and_api_error_never(sandbox, night):
    billing, at = night["billing"], time.time() - 3 * HOUR
    edit = build_tool_records(at, "Write", {"file_path": f"file {HOSTILE_TEXT}"})
    failed_edit = build_tool_records(at, "Edit", {"file_path": "unchanged.py"}, is_error=True)
    error = build_limit(at, text="API Error: key sk-secret")
    write_transcript(billing, edit, failed_edit, build_answer(at, f"answer {HOSTILE_TEXT}"), error, b'{"type": "assis')
    create_commit(billing.cwd, f"amended {HOSTILE_TEXT}", at, "--amend")
    output = sandbox.run_cli("report", "billing").stdout
    assert output.count("[bold]x[/bold] :smile: \\x1b]0;title\\x07") == 3
    assert not any(text in output for text in ("\x1b", "\x07", "\u202e", "sk-secret", "unchanged.py", "Split the"))


def test_large_transcript_is_read_from_its_end_and_says_so(sandbox, night):
    billing, at = night["billing"], time.time() - 3 * HOUR
    path = write_transcript(billing, build_tool_records(at, "Write", {"file_path": "early.py"}))
    os.truncate(path, 500 << 20)
    with path.open("ab") as file:
        file.write(b"\n" + build_tool_records(at, "Write", {"file_path": "late.py"}) + build_answer(at))
    session = load_report(sandbox)["billing"]
    assert (session["changed_files"], session["last_answer"]) == (["late.py"], "All done.")
    assert "Only the end" in session["notes"][0]


@pytest.mark.parametrize("columns", [40, 120])
@pytest.mark.parametrize("command", ["status", "report"])
def test_output_fits_terminal(sandbox, night, command, columns):
    record = replace(night["billing"], name="請求書" * 9, cwd="/" + "long" * 40)
    sandbox.query_database(
        "UPDATE sessions SET data = json_set(data, '$.name', ?, '$.cwd', ?) WHERE id = '77e1'", record.name, record.cwd
    )
    terminal = sandbox.open_terminal(columns=columns)
    terminal.send_line(f"claude-restarter {command}")
    sandbox.wait_until(
        lambda: "waiting" in (screen := terminal.capture_screen()) and screen.rstrip().endswith(SHELL_PROMPT)
    )
    wrapped, joined = (terminal.run_tmux("capture-pane", "-p", "-S", "-", *flags) for flags in ([], ["-J"]))
    assert len(wrapped.rstrip().splitlines()) == len(joined.rstrip().splitlines())
    assert any(line.startswith("needs-user  shop") for line in joined.splitlines())


def test_piped_status_has_one_line_for_each_session_and_named_log_lines(sandbox, night):
    lines = sandbox.run_cli("status").stdout.splitlines()
    assert [line.split()[0] for line in lines[:5]] == ["SESSION", "91c0", "3f2a", "c41d", "77e1"]
    assert lines[-1].endswith(" api stopped: 5-hour limit") and "+00:00" not in lines[-1]
    assert lines[4].endswith("its last answer has a question · claude-restarter attach 77e1")
    output = sandbox.run_cli("status", "shop").stdout
    assert output.count(" shop ") == 4 and "billing" not in output
