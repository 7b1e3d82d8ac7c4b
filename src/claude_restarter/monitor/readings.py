"""Move the mod's usage readings into the database, and look up an account's windows.

The mod starts no process for a reading: it writes a file, which the next command or monitor that needs it imports.
"""

import os
import time
from contextlib import suppress
from copy import replace
from pathlib import Path

import msgspec
from msgspec import Struct

from claude_restarter import paths
from claude_restarter.claude import usage
from claude_restarter.claude.usage import Account, Reading, ReadingBatch, TranscriptMetadata
from claude_restarter.errors import RestarterError
from claude_restarter.policy import forecast
from claude_restarter.policy.forecast import Share, WindowUsage
from claude_restarter.store import quota
from claude_restarter.store.database import StoreError
from claude_restarter.system import files

RECENT_READING_COUNT = 20
METADATA_BYTES = 128 << 10  # Claude Code writes a transcript's metadata at its start, and repeats it near its end.
WRITE_TIMEOUT_SECONDS = 60  # A file that is still malformed after this time is not being written.
_CLAIMED_SUFFIX = ".claimed"

type _Unsaved = list[tuple[Account, Reading]]  # Oldest first.


class AccountUsage(Struct, frozen=True):
    """What is known of an account now. `windows` includes those that have reset since their last reading."""

    account: Account
    readings: list[Reading]  # Oldest first, and at least one.
    windows: tuple[WindowUsage, ...]
    shares: list[Share]

    @property
    def last_reading(self) -> Reading:
        """The latest of `readings`."""
        return self.readings[-1]


def load_usage(now: float, history_seconds: float = 0) -> list[AccountUsage]:
    """Return each account's usage, the most recently used first. Forecasts and shares need a day's history."""
    unsaved, result = import_readings(), []
    for account in _list_accounts(unsaved, now):
        if readings := _load_readings(unsaved, account, now - history_seconds):
            windows = forecast.summarize_windows(readings, now)
            result.append(AccountUsage(account, readings, windows, forecast.compute_shares(readings, windows, now)))
    return result


def load_windows(config_dir: str | None, conversation_id: str | None, now: float) -> tuple[WindowUsage, ...]:
    """Return the windows of the account that a conversation uses; none if its responses report none."""
    unsaved = import_readings()
    last = next((each for each in reversed(unsaved) if each[1].conversation_id == conversation_id), None)
    if last := last or (quota.find_last_reading(conversation_id) if conversation_id else None):
        account, reading = last
        accounts = [] if reading.uses_api_key or (reading.cost_usd and not reading.windows) else [account]
    else:  # It has had no turn, so this process's environment has to tell.
        expected = _resolve_config_directory(config_dir), usage.get_provider(os.environ)
        accounts = [] if "ANTHROPIC_API_KEY" in os.environ else _list_accounts(unsaved, now)
        accounts = [each for each in accounts if (each.config_directory, each.provider) == expected]
    readings = _load_readings(unsaved, accounts[0], now) if accounts else []
    # A forecast changes with `now`, and a monitor acts on each change of the result.
    return tuple(replace(window, exhausted_at=None) for window in forecast.summarize_windows(readings, now))


def shares_provider(conversation_id: str | None) -> bool:
    """Return False if our environment is known to select another provider or login than `conversation_id` has."""
    uses_api_key = "ANTHROPIC_API_KEY" in os.environ
    if (last := quota.find_last_reading(conversation_id) if conversation_id else None) is None:
        return not uses_api_key
    return (last[0].provider, last[1].uses_api_key) == (usage.get_provider(os.environ), uses_api_key)


def import_readings() -> _Unsaved:
    """Store and delete the mod's files. If the database cannot be written, they stay, and their readings are returned.

    Each file is renamed first, so that a reading that comes meanwhile is not lost.
    """
    directory = paths.get_readings_directory()
    for name in files.list_names(directory):
        if not name.endswith(_CLAIMED_SUFFIX):
            with suppress(OSError):
                os.rename(directory / name, directory / f"{os.urandom(8).hex()}{_CLAIMED_SUFFIX}")
    claimed_paths = [directory / name for name in files.list_names(directory) if name.endswith(_CLAIMED_SUFFIX)]
    batches = {path: _read_batch(path) for path in claimed_paths}
    try:
        if any(batches.values()):
            quota.save_readings(filter(None, batches.values()), time.time())
    except StoreError:
        unsaved = {(account, each) for account, readings in filter(None, batches.values()) for each in readings}
        return sorted(unsaved, key=lambda each: each[1].at)
    for path, batch in batches.items():
        if batch or files.is_older_than(path, WRITE_TIMEOUT_SECONDS):
            with suppress(OSError):
                path.unlink()
    return []


def _list_accounts(unsaved: _Unsaved, now: float) -> list[Account]:
    return list(dict.fromkeys([*(account for account, _ in reversed(unsaved)), *quota.list_accounts(now)]))


def _load_readings(unsaved: _Unsaved, account: Account, since: float) -> list[Reading]:
    stored = quota.load_readings(account, since, RECENT_READING_COUNT)
    return [*stored, *(reading for each, reading in unsaved if each == account)]


def _read_batch(path: Path) -> tuple[Account, list[Reading]] | None:
    if files.is_older_than(path, quota.RETENTION_SECONDS):
        return None
    try:
        batch = msgspec.convert(files.read_json_object(path), ReadingBatch)
    except RestarterError, msgspec.ValidationError:
        return None
    config_dir = batch.environment.get("CLAUDE_CONFIG_DIR")
    directory = _resolve_config_directory(config_dir and os.path.join(batch.cwd, config_dir))
    return usage.convert_batch(batch, directory, _read_metadata(Path(directory), batch.conversation_id))


def _read_metadata(claude_directory: Path, conversation_id: str) -> TranscriptMetadata:
    for path in paths.find_transcripts(claude_directory, conversation_id):
        with suppress(OSError), path.open("rb") as file:
            head = file.read(METADATA_BYTES)
            file.seek(max(len(head), os.fstat(file.fileno()).st_size - METADATA_BYTES))
            return usage.parse_metadata(b"\n".join([head, file.read(METADATA_BYTES)]))
    return TranscriptMetadata()


def _resolve_config_directory(config_dir: str | None) -> str:
    return os.path.realpath(paths.get_claude_directory(config_dir))
