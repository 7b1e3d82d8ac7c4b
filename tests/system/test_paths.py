"""The locations of our files on macOS, with and without $XDG_*."""

import sys

import pytest
from store.fixtures import clear_path_caches

from claude_restarter import paths
from claude_restarter.store.config_file import ConfigFile

XDG_VARIABLES = ("XDG_STATE_HOME", "XDG_CONFIG_HOME")


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in XDG_VARIABLES:
        monkeypatch.setenv(name, str(tmp_path / name))
    clear_path_caches()
    yield tmp_path
    clear_path_caches()


@pytest.mark.parametrize("unset_variables", [(), XDG_VARIABLES], ids=["terminal", "launchd"])
def test_macos_paths_ignore_xdg_variables(home, monkeypatch, unset_variables):
    for name in unset_variables:
        monkeypatch.delenv(name)
    support_directory = home / "Library/Application Support/claude-restarter"
    assert paths.get_database_file() == support_directory / "state.db"
    assert paths.get_sessions_directory() == support_directory / "sessions"
    assert paths.get_log_directory() == home / "Library/Logs/claude-restarter"
    assert paths.list_config_paths()[-1] == support_directory / "config.json"


def test_xdg_config_file_of_release_1_0_is_used_on_macos(home):
    path = home / "XDG_CONFIG_HOME/claude-restarter/config.json"
    path.parent.mkdir(parents=True)
    path.write_text('{"marginSeconds": 7}')
    assert ConfigFile().config.margin_seconds == 7
