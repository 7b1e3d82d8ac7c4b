"""A monitor's access to the database, at the edges: a moved conversation, a failed write, a killed monitor."""

from store.fixtures import (
    block_writes,
    build_record,
    find_files_containing,
    load_records,
    load_texts,
    read_sample,
    write_legacy_file,
)

from claude_restarter import paths
from claude_restarter.claude.tracking import Conversation
from claude_restarter.monitor import discovery, supervisor
from claude_restarter.monitor.session_store import SessionStore
from claude_restarter.policy.state import InputCheckpoint
from claude_restarter.store import messages, sessions
from claude_restarter.store.sessions import Lifecycle


def test_queue_follows_conversation_to_background_at_first_observation(state_directory):
    messages.add_messages("old", messages.create_messages(["open a PR"]))
    queue = SessionStore("old", print).refresh_queue(Conversation("new-id", job_id="new"))
    assert ([message.text for message in queue], load_texts("old")) == (["open a PR"], [])


def test_queue_stays_with_conversation_after_clear(state_directory):
    messages.add_messages("old", messages.create_messages(["open a PR"]))
    assert (SessionStore("old", print).refresh_queue(Conversation("new")), load_texts("old")) == ((), ["open a PR"])


def test_session_that_ends_on_full_disk_is_not_listed_as_interrupted(state_directory):
    for session_id, lifecycle in [("0001", None), ("0002", Lifecycle.ENDED), ("0003", Lifecycle.INTERRUPTED)]:
        sessions.save_record(record := build_record(session_id))
        with block_writes():
            SessionStore(record.conversation_id, print).close_record(record, lifecycle)
    assert [view.id for view in discovery.list_sessions().sessions] == ["0003"]
    supervisor.run_maintenance()
    assert (list(load_records()), list(paths.get_sessions_directory().iterdir())) == (["0003"], [])


def test_monitor_that_took_over_before_import_gets_its_queue_afterwards(state_directory):
    old_record = read_sample("record-format-1")
    conversation = Conversation(old_record["conversation"])
    legacy_paths = [
        write_legacy_file("sessions/3f2a.json", old_record),
        write_legacy_file(f"queues/{conversation.id}.json", read_sample("queue-format-1")),
    ]
    sessions.claim_resume_slot(0)  # This creates the database.
    store = SessionStore(conversation.id, print)
    with block_writes():
        stored, channel = supervisor.acquire_session("3f2a")
        store.save_record(stored.record)
        assert (store.refresh_queue(conversation), store.can_claim) == ((), False)
    assert store.retry_write(stored.record)
    assert (len(store.refresh_queue(conversation)), store.can_claim) == (2, True)
    assert not any(path.exists() for path in legacy_paths)
    channel.close()


def test_clearing_queue_erases_copy_in_checkpoint_of_killed_monitor(state_directory):
    record = build_record(cwd="/caf\udce9", input_checkpoint=InputCheckpoint("zebra", "zebra", 5, None))
    sessions.save_record(record)
    messages.clear_queue(record.conversation_id)
    assert (find_files_containing("zebra"), load_records()[record.id].cwd) == ([], record.cwd)
