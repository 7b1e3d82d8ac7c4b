from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import replace

import pytest
from store.fixtures import build_record, execute_sql, find_files_containing, load_records, load_texts

from claude_restarter.errors import RestarterError
from claude_restarter.store import messages, sessions
from claude_restarter.store.database import StoreError
from claude_restarter.store.messages import Claim

pytestmark = pytest.mark.usefixtures("state_directory")


def queue_message(conversation_id, text):
    messages.add_messages(conversation_id, messages.create_messages([text]))
    return messages.load_queue(conversation_id)[-1]


def test_parallel_writers_lose_no_message():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: messages.add_messages("a", messages.create_messages([str(number)])), range(40)))
    assert sorted(map(int, load_texts("a"))) == list(range(40))


def test_append_beyond_max_length_queues_nothing():
    messages.add_messages("a", messages.create_messages(["text"] * (messages.MAX_QUEUE_LENGTH - 1)))
    with pytest.raises(RestarterError, match="nothing was queued"):
        messages.add_messages("a", messages.create_messages(["one", "two"]))
    assert messages.load_queue_lengths() == {"a": messages.MAX_QUEUE_LENGTH - 1}


@pytest.mark.parametrize("data", ["", "[]", '{"id": 1}'])
def test_damaged_queue_is_reported_and_kept_until_cleared(sandbox, data):
    queue_message("a", "one")
    execute_sql("UPDATE messages SET data = ?", data)
    with pytest.raises(StoreError, match="damaged"):
        queue_message("a", "two")
    sandbox.run_cli("enable")
    assert "damaged" in sandbox.run_cli("then", "--list", expected_exit_code=1).stderr
    assert sandbox.query_database("SELECT data FROM messages") == [(data,)]
    sandbox.run_cli("then", "--clear")
    assert messages.load_queue_lengths() == {}


def test_moved_queue_precedes_destination_queue():
    for conversation_id, text in [("b", "three"), ("a", "one"), ("c", "other"), ("b", "four"), ("a", "two")]:
        queue_message(conversation_id, text)
    messages.move_queue("a", "b")
    queue_message("b", "five")
    assert messages.load_queue_lengths() == {"b": 5, "c": 1}
    assert load_texts("b") == ["one", "two", "three", "four", "five"]


def test_failed_move_changes_neither_queue():
    messages.add_messages("a", messages.create_messages(["one", "two"]))
    queue_message("b", "three")
    # FAIL keeps the statement's earlier rows, so only the transaction can undo them.
    condition = "(SELECT count(*) FROM messages WHERE conversation_id = 'a') = 1"
    execute_sql(f"CREATE TRIGGER fault BEFORE UPDATE ON messages WHEN {condition} BEGIN SELECT RAISE(FAIL, ''); END")
    with pytest.raises(StoreError):
        messages.move_queue("a", "b")
    assert (load_texts("a"), load_texts("b")) == (["one", "two"], ["three"])


def test_claim_fails_for_removed_message_and_rolls_back_record():
    message = queue_message("a", "one")
    messages.remove_messages("a", [message.id])
    with pytest.raises(StoreError, match="held or claimed"):
        sessions.save_record(build_record(), claim=Claim("a", message, 5))
    assert load_records() == {}


def test_claim_succeeds_only_for_current_claim_time():
    message = queue_message("a", "one")
    sessions.save_record(build_record(), claim=Claim("a", message, 5))
    with pytest.raises(StoreError, match="held or claimed"):
        sessions.save_record(build_record(), claim=Claim("a", message, 6))
    assert messages.load_queue("a") == (replace(message, claimed_at=5),)
    sessions.save_record(build_record(), claim=Claim("a", replace(message, claimed_at=5), 7))
    assert messages.load_queue("a") == (replace(message, claimed_at=7),)


def test_exactly_one_parallel_claim_succeeds():
    message = queue_message("a", "one")

    def try_claim(timestamp):
        with suppress(StoreError):
            sessions.save_record(build_record(), claim=Claim("a", message, timestamp))
            return timestamp
        return None

    with ThreadPoolExecutor(8) as pool:
        assert list(filter(None, pool.map(try_claim, range(1, 9)))) == [messages.load_queue("a")[0].claimed_at]


@pytest.mark.parametrize("repeat_count", [1, 2000], ids=["inline", "overflow pages"])
@pytest.mark.parametrize("operation", ["deliver", "remove", "clear"])
def test_deleted_text_remains_in_no_file(operation, repeat_count):
    queue_message("other", "unrelated")
    message, record = queue_message("a", "secret " * repeat_count), build_record(conversation_id="a")
    sessions.save_record(record, claim=Claim("a", message, 5))
    assert find_files_containing("secret") == ["state.db"]
    match operation:
        case "deliver":
            sessions.save_record(record, delivered_ids=[message.id])
        case "remove":
            messages.remove_messages("a", [message.id])
        case "clear":
            messages.clear_queue("a")
    assert (find_files_containing("secret"), load_texts("other")) == ([], ["unrelated"])


def test_removed_check_guards_messages_that_were_queued_with_it():
    messages.add_messages("a", messages.create_messages(["one", "two", "three"], check="pytest"))
    queue_message("a", "later")
    messages.remove_messages("a", [each.id for each in messages.load_queue("a")[:2]])
    assert [(each.text, each.check) for each in messages.load_queue("a")] == [("three", "pytest"), ("later", None)]
    messages.remove_messages("a", [messages.load_queue("a")[0].id])
    assert messages.load_queue("a")[0].check is None


@pytest.mark.parametrize(
    "change",
    [
        lambda: messages.add_hold("a", messages.PAUSE_HOLD),
        lambda: messages.add_messages("a", messages.create_messages(["urgent"]), is_first=True),
    ],
)
def test_claim_fails_after_hold_or_new_first_message(change):
    claim = Claim("a", queue_message("a", "one"), 5)
    change()
    with pytest.raises(StoreError, match="changed, held or claimed"):
        sessions.save_record(build_record(), claim=claim)


def test_hold_moves_with_queue():
    queue_message("a", "one")
    messages.add_hold("a", messages.PAUSE_HOLD)
    messages.move_queue("a", "b")
    assert messages.load_holds() == {("b", messages.PAUSE_HOLD)}
