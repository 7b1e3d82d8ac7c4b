"""Stored readings and the order, and the windows that a conversation is given."""

import sqlite3
import time
from contextlib import closing

import pytest
from store.fixtures import SAMPLE_DIRECTORY
from store.samples import CONVERSATION_ID

from claude_restarter import paths
from claude_restarter.claude.usage import Account, Reading, Window, WindowKind
from claude_restarter.monitor import readings
from claude_restarter.store import quota
from claude_restarter.store.quota import OrderEntry
from support.readings import build_reading, write_readings

pytestmark = pytest.mark.usefixtures("state_directory")

ACCOUNT = Account("/home/user/.claude", "anthropic")
WINDOW = Window(WindowKind.FIVE_HOUR, 42, 1798793400)


def save_readings(times, now=0):
    quota.save_readings([(ACCOUNT, [Reading(at, "a", "/work", None, 1, (WINDOW,)) for at in times])], now)


def load_times(since=0, min_count=1):
    return [reading.at for reading in quota.load_readings(ACCOUNT, since, min_count)]


def test_schema_1_sample_has_reading_order_and_warning():
    with closing(sqlite3.connect(paths.get_database_file())) as connection:
        connection.executescript((SAMPLE_DIRECTORY / "database-1.sql").read_text())
    reading = Reading(1798788700, CONVERSATION_ID, "/home/user/billing", "Billing", 0.25, (WINDOW,))
    assert (quota.list_accounts(reading.at), quota.load_readings(ACCOUNT, 0, 1)) == ([ACCOUNT], [reading])
    assert quota.find_last_reading(CONVERSATION_ID) == (ACCOUNT, reading)
    assert quota.load_order() == [OrderEntry("0001", CONVERSATION_ID, "Billing")]
    assert not quota.claim_warning(ACCOUNT, WINDOW.kind, WINDOW.resets_at)
    assert quota.claim_warning(Account("/other", "anthropic"), WINDOW.kind, WINDOW.resets_at)


def test_repeated_reading_is_stored_once_and_expired_reading_is_deleted():
    save_readings([1, 2])
    save_readings([2, 3])
    assert load_times() == [1, 2, 3]
    save_readings([4], now=quota.RETENTION_SECONDS + 2.5)
    assert load_times() == [3, 4]


def test_load_returns_at_least_min_count_readings():
    save_readings([1, 2, 3, 4])
    assert (load_times(since=1, min_count=2), load_times(since=9, min_count=2)) == ([2, 3, 4], [3, 4])


def test_rank_follows_session_id_or_conversation():
    order = [OrderEntry("3f2a", None, "billing"), OrderEntry("7c1d", "abc", "api")]
    queries = [("3f2a", "cleared"), ("reopened", "abc"), ("other", None)]
    assert [quota.find_rank(order, *query) for query in queries] == [0, 1, 2]


def test_conversation_gets_windows_of_its_own_account_only(sandbox):
    now, other_directory = time.time(), str(sandbox.home / "other")
    environment = {"ANTHROPIC_BASE_URL": sandbox.api.url}
    write_readings(sandbox, build_reading(now - 4, five_hour=(40, now + 600)), name="billing", **environment)
    write_readings(sandbox, build_reading(now - 3, five_hour=(42, now + 600)), name="api", **environment)
    write_readings(sandbox, build_reading(now - 2), name="unmetered", **environment)
    environment["CLAUDE_CONFIG_DIR"] = other_directory
    write_readings(sandbox, build_reading(now - 1, five_hour=(7, now + 600)), name="site", **environment)
    queries = [(None, "billing"), (other_directory, "site"), (None, "unmetered"), (None, "new"), ("/unused", "new")]
    percents = [[window.used_percent for window in readings.load_windows(*query, now)] for query in queries]
    assert percents == [[42], [7], [], [42], []]
