from concurrent.futures import ThreadPoolExecutor
from copy import replace

import pytest
from store.fixtures import (
    PENDING_RESUME,
    STOPPED_AT,
    block_writes,
    build_record,
    execute_sql,
    find_files_containing,
    load_records,
    load_texts,
)

from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.state import Cancelled, Ready, Scheduled, Sent, Standby, Status, Typing
from claude_restarter.store import messages, sessions

pytestmark = pytest.mark.usefixtures("state_directory")


@pytest.mark.parametrize(
    "stage", [Scheduled(), Ready(5), Sent(5), Standby(Reason.SUPERSEDED), Cancelled(Reason.CANCELLED)], ids=repr
)
def test_stage_round_trips(stage):
    record = build_record(pending_resume=replace(PENDING_RESUME, stage=stage))
    sessions.save_record(record)
    assert load_records() == {record.id: record}


@pytest.mark.parametrize(
    ("stage", "expected_stage"), [(Typing(("secret",), 1, "secret"), Ready(STOPPED_AT)), (Sent(5, "secret"), Sent(5))]
)
def test_banner_and_message_text_are_not_stored(stage, expected_stage):
    resume = replace(PENDING_RESUME, stage=stage, stop=replace(PENDING_RESUME.stop, banner="secret"))
    sessions.save_record(build_record(pending_resume=resume))
    assert find_files_containing("secret") == []
    assert load_records()["3f2a"].pending_resume == replace(PENDING_RESUME, stage=expected_stage)


def test_lone_surrogates_round_trip(sandbox):
    record = build_record(cwd="/home/caf\udce9", name="na\udcefve")
    sessions.save_record(record)
    messages.add_messages(record.conversation_id, messages.create_messages(["open \udcff.txt"]))
    assert (load_records(), load_texts(record.conversation_id)) == ({record.id: record}, ["open \udcff.txt"])
    assert [(each["cwd"], each["name"]) for each in sandbox.list_sessions()] == [(record.cwd, record.name)]
    assert record.id in sandbox.run_cli("status").stdout
    for selector in (record.name, "caf\udce9"):
        assert "1. open " in sandbox.run_cli("then", "--list", "-s", selector).stdout


def test_parallel_writers_lose_no_record():
    records = {str(number): build_record(str(number)) for number in range(40)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(sessions.save_record, records.values()))
    assert load_records() == records


@pytest.mark.parametrize(
    "assignment",
    [
        "data = ''",
        "data = '[]'",
        "data = json_remove(data, '$.cwd')",
        "data = json_set(data, '$.status.state', 'of-a-newer-release')",
        "lifecycle = 'unknown'",
    ],
)
def test_damaged_row_is_reported_and_kept_and_hides_no_other(sandbox, assignment):
    for session_id in ("aaaa", "bbbb"):
        sessions.save_record(build_record(session_id))
    execute_sql(f"UPDATE sessions SET {assignment} WHERE id = 'aaaa'")
    rows = sandbox.query_database("SELECT * FROM sessions")
    sandbox.run_cli("enable")
    output = sandbox.run_cli("status", "--all").stdout
    assert "could not read session aaaa" in output and "\nbbbb " in output
    assert sandbox.query_database("SELECT * FROM sessions") == rows


def test_unknown_field_and_column_are_ignored():
    sessions.save_record(build_record())
    execute_sql("UPDATE sessions SET data = json_set(data, '$.added_field', 1)")
    execute_sql("ALTER TABLE sessions ADD COLUMN added_column")
    assert load_records() == {"3f2a": build_record()}
    sessions.save_record(build_record(name="renamed"))
    assert load_records()["3f2a"].name == "renamed"


def test_cancel_request_applies_only_to_its_stop_until_deleted():
    sessions.save_cancel_request("3f2a", PENDING_RESUME)
    later_resume = replace(PENDING_RESUME, stop=replace(PENDING_RESUME.stop, at=STOPPED_AT + 60))
    sessions.save_record(build_record(pending_resume=later_resume))
    assert load_records()["3f2a"].pending_resume == later_resume
    sessions.save_record(build_record())
    record = load_records()["3f2a"]
    assert record.pending_resume.stage == Cancelled(Reason.CANCELLED)
    assert record.status == Status(SessionState.CANCELLED, Reason.CANCELLED)
    sessions.delete_cancel_requests("3f2a")
    assert load_records() == {"3f2a": build_record()}


def test_resume_slots_are_spaced_also_after_clock_change():
    assert [sessions.claim_resume_slot(now) for now in (9000, 9000, 9001, 9100, 50)] == [9000, 9003, 9006, 9100, 50]


def test_parallel_claims_get_distinct_resume_slots():
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(sessions.claim_resume_slot, [9000] * 8)) == list(range(9000, 9024, 3))


def test_resume_slot_is_immediate_if_store_fails():
    sessions.claim_resume_slot(9000)
    with block_writes():
        assert sessions.claim_resume_slot(9000) == 9000
