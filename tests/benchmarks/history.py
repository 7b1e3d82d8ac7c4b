"""How the cost of commands scales with the number of stored records."""

import re
import uuid

from benchmarks.sessions import create_fake_claude_sandbox, start_sessions
from benchmarks.timing import benchmark_command, measure_ms, print_median

LARGE_RECORD_COUNT = 30_000


def create_interrupted_record(sandbox):
    start_sessions(sandbox, 1)
    sandbox.kill_processes()


def create_ended_record(sandbox):
    sandbox.run_cli("run", "work")


def copy_record(sandbox, state, record_count):
    """Make `record_count` copies of the only record, each with its own id, conversation, log and directory."""
    # In one directory, all but the last few ended records would be pruned.
    (record,), (log_path,) = sandbox.read_records(), sandbox.find_state_files("log/*.log")
    log_text, copies = log_path.read_text(), []
    session_ids = [session_id for index in range(record_count + 1) if (session_id := f"{index:04x}") != record["id"]]
    for session_id in session_ids[:record_count]:
        directory = sandbox.project / session_id
        directory.mkdir()
        copies.append(record | {"id": session_id, "conversation_id": str(uuid.uuid4()), "cwd": str(directory)})
        log_path.with_stem(session_id).write_text(re.sub(rf"\b{record['id']}\b", session_id, log_text))
    sandbox.write_records(copies, state)
    sandbox.query_database(
        "INSERT INTO history SELECT id, event, at, cause FROM sessions, history WHERE id != session_id"
    )


def run_headless(sandbox):
    result = sandbox.run_command(*sandbox.build_shell_command("claude -p hello"))
    assert (result.returncode, result.stdout, result.stderr) == (0, "All done.\n", ""), result


def run_benchmarks(round_count):
    for state, create_record in [("interrupted", create_interrupted_record), ("ended", create_ended_record)]:
        for record_count in (1, LARGE_RECORD_COUNT):
            with create_fake_claude_sandbox() as sandbox:
                create_record(sandbox)
                sandbox.wait_for_state(state)
                copy_record(sandbox, state, record_count - 1)
                scenario = f"{record_count:,} {state}"
                benchmark_command(sandbox, "status", scenario, round_count)
                benchmark_command(sandbox, "status --json", scenario, round_count)
                benchmark_command(sandbox, "status --all", scenario, 3)
                print_median(
                    f"a whole claude -p, {scenario}", [measure_ms(run_headless, sandbox) for _ in range(round_count)]
                )
                assert len(sandbox.read_records()) >= record_count, "records were removed while they were timed"
