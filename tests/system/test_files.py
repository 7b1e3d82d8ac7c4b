"""Atomic file edits, and locks."""

import fcntl
import json
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from claude_restarter.errors import RestarterError
from claude_restarter.system import files

COMMANDS_BY_FILE = {
    ".bashrc": ["install"],
    ".claude-restarter.json": ["message", "go on"],
    ".claude/settings.json": ["ide", "disable"],
}


@pytest.fixture
def sandbox(sandbox):
    """Return a sandbox whose function file exists, so that the rc file is the first that `install` writes."""
    sandbox.run_cli("install")
    sandbox.write_file(".bashrc", "export A=1\n")
    return sandbox


@pytest.mark.parametrize("name", COMMANDS_BY_FILE)
def test_full_disk_leaves_file_unchanged(sandbox, name):
    sandbox.write_claude_settings(autoContinueAtUsageLimit=True)
    original_content = (sandbox.home / name).read_bytes()
    result = sandbox.run_cli(
        *COMMANDS_BY_FILE[name],
        expected_exit_code=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10)),
    )
    # `ide` first saves the setting's previous value in ide.json.
    expected_path = ".claude-restarter/ide.json" if "settings" in name else name
    assert f"could not write {sandbox.home / expected_path}" in result.stderr
    assert (sandbox.home / name).read_bytes() == original_content
    assert list(sandbox.home.rglob("*-new")) == []


@pytest.mark.parametrize("name", COMMANDS_BY_FILE)
def test_kill_during_write_leaves_file_unchanged(sandbox, name):
    sandbox.write_claude_settings(autoContinueAtUsageLimit=True)
    original_content = (sandbox.home / name).read_bytes()
    code = (
        "import resource, signal; from claude_restarter.__main__ import main;"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10)); main()"
    )
    assert sandbox.run_command(sys.executable, "-B", "-c", code, *COMMANDS_BY_FILE[name]).returncode == -signal.SIGXFSZ
    assert (sandbox.home / name).read_bytes() == original_content
    sandbox.run_cli(*COMMANDS_BY_FILE[name])
    assert list(sandbox.home.rglob("*-new")) == []


def test_concurrent_writers_lose_no_key(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: files.set_json_key(tmp_path / "file", str(number), number), range(40)))
    assert len(json.loads((tmp_path / "file").read_text())) == 40


def test_lock_times_out_until_holder_releases_it(tmp_path):
    path = tmp_path / "test.lock"
    with files.Lock(path):
        with pytest.raises(files.LockTimeoutError, match=r"held for over 0\.05 s.*test\.lock"):
            files.Lock(path, 0.05)
        assert files.try_lock(path) is None
    files.try_lock(path).release()
    assert not path.exists()


def test_lock_and_flock_exclude_each_other(tmp_path):
    path = tmp_path / "test.lock"
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert files.try_lock(path) is None
    with files.Lock(path), path.open() as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_release_keeps_lock_file_that_another_holder_recreated(tmp_path):
    path = tmp_path / "test.lock"
    first_lock = files.Lock(path)
    path.unlink()
    with files.Lock(path):
        first_lock.release()
        assert files.try_lock(path) is None


def test_incremental_reader_reads_at_most_max_bytes_from_end(tmp_path):
    path = tmp_path / "transcript"
    reader = files.IncrementalReader(path, (), max_bytes=12)
    for numbers in (range(100), range(100, 200)):  # The first read, and one after the file has grown.
        with path.open("a") as file:
            file.writelines(f"{number:04}\n" for number in numbers)
        assert reader.read_summary(lambda summary, line: (*summary, int(line))) == tuple(numbers[-2:])


def test_edit_keeps_hard_link(tmp_path):
    path, link = tmp_path / "rc", tmp_path / "link"
    path.write_bytes(b"first\n")
    link.hardlink_to(path)
    for content in (b"longer than before\n", b"short\n"):
        assert files.edit_file(path, lambda _, content=content: content)
        assert link.read_bytes() == content and link.samefile(path)


def test_backup_of_failed_write_to_hard_link_is_not_overwritten(tmp_path):
    path, backup_path = tmp_path / "rc", tmp_path / "rc.claude-restarter-backup"
    path.write_text("half")
    (tmp_path / "link").hardlink_to(path)
    backup_path.write_text("original")
    with pytest.raises(RestarterError, match="restore the file from"):
        files.edit_file(path, lambda _: b"new")
    assert (path.read_text(), backup_path.read_text()) == ("half", "original")
