"""The locations of our files and of Claude Code's."""

import os
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from platformdirs import PlatformDirs
from platformdirs.unix import Unix

_APP_NAME = "claude-restarter"
_DIRECTORIES = PlatformDirs(_APP_NAME, appauthor=False)
XDG_DIRECTORIES = Unix(_APP_NAME)  # Release 1.0 used these on macOS too.


def list_config_paths() -> list[Path]:
    """Return the candidates for the config file. The first that exists is used, and the last if none does."""
    home_path = Path.home() / ".claude-restarter.json"
    if sys.platform == "darwin":
        return [home_path, XDG_DIRECTORIES.user_config_path / "config.json", get_state_directory() / "config.json"]
    return [home_path, PlatformDirs(_APP_NAME, appauthor=False, roaming=True).user_config_path / "config.json"]


def get_home_directory() -> Path:
    """Return the directory for files that no variable may move, and that must outlast the state directory."""
    return Path.home() / ".claude-restarter"


def get_disabled_marker() -> Path:
    """Return the empty file that `disable` creates. The shell function reads it too."""
    return get_home_directory() / "disabled"


def get_uninstalled_marker() -> Path:
    """Return the empty file that `uninstall` creates, for open terminals and running monitors."""
    return get_home_directory() / "uninstalled"


def is_disabled() -> bool:
    """Return whether `disable` is in effect."""
    return get_disabled_marker().exists()


def is_uninstalled() -> bool:
    """Return whether `uninstall` has run since the last `install`."""
    return get_uninstalled_marker().exists()


def create_marker(path: Path) -> None:
    """Create the empty file `path`, and its directory."""
    make_private_directory(path.parent)
    path.touch(0o600)


def get_ide_changes_file() -> Path:
    """Return the file in which `ide` records what `uninstall` has to restore."""
    return get_home_directory() / "ide.json"


def get_mod_directory() -> Path:
    """Return the directory of the pipes and files through which monitors and the mod communicate."""
    return get_home_directory() / "mod"


def get_readings_directory() -> Path:
    """Return the directory in which the mod leaves usage readings."""
    return get_home_directory() / "readings"


def get_function_file(shell: str) -> Path:
    """Return the file that the block in the rc file of `shell` sources."""
    return get_home_directory() / f"claude.{'ps1' if shell == 'powershell' else shell}"


@cache
def get_state_directory() -> Path:
    """Return the directory of the database, the locks and the pipes."""
    return _get_macos_directory("Application Support") if sys.platform == "darwin" else _DIRECTORIES.user_state_path


@cache
def get_log_directory() -> Path:
    """Return the directory of the sessions' logs."""
    return _get_macos_directory("Logs") if sys.platform == "darwin" else _DIRECTORIES.user_log_path


def get_database_file() -> Path:
    """Return the path of the SQLite database."""
    return get_state_directory() / "state.db"


def get_sessions_directory() -> Path:
    """Return the directory of each session's lock and pipes."""
    return get_state_directory() / "sessions"


def get_conversation_lock_directory() -> Path:
    """Return the directory of each conversation's lock and marker."""
    return get_state_directory() / "conversations"


def get_documents_directory() -> Path:
    """Return the user's Documents directory, which holds PowerShell's profiles."""
    return _DIRECTORIES.user_documents_path


def get_claude_link() -> Path:
    """Return the link to the `claude` that `install` found, for jobs that run with a minimal PATH."""
    return get_state_directory() / "claude"


def get_claude_directory(config_dir: str | None) -> Path:
    """Return Claude Code's config directory, given the value of $CLAUDE_CONFIG_DIR."""
    return Path(config_dir) if config_dir else Path.home() / ".claude"


def get_current_claude_directory() -> Path:
    """Return Claude Code's config directory for the environment of this process."""
    return get_claude_directory(get_config_dir_variable())


def get_claude_state_file(config_dir: str | None) -> Path:
    """Return `.claude.json`, in which Claude Code records the directories that the user trusts."""
    return Path(config_dir or Path.home()) / ".claude.json"


def get_plugin_directory(config_dir: str | None) -> Path:
    """Return our plugin's directory. Claude Code refuses a plugin whose name starts with "claude-"."""
    return get_claude_directory(config_dir) / "skills" / "restarter"


def get_plugin_hooks_file(config_dir: str | None) -> Path:
    """Return our plugin's `hooks.json`."""
    return get_plugin_directory(config_dir) / "hooks" / "hooks.json"


def has_plugin(config_dir: str | None) -> bool:
    """Return whether Claude Code finds our plugin, of any release, in `config_dir`."""
    return get_plugin_hooks_file(config_dir).exists()


def find_transcripts(claude_directory: Path, conversation_id: str) -> list[Path]:
    """Return the transcripts of `conversation_id`: one for each project directory that it has run in."""
    return list(claude_directory.glob(f"projects/*/{conversation_id}.jsonl"))


def get_job_file(claude_directory: Path, job_id: str) -> Path:
    """Return the file in which Claude Code stores the state of the background job `job_id`."""
    return claude_directory / "jobs" / job_id / "state.json"


def get_config_dir_variable(environment: Mapping[str, str] | None = None) -> str | None:
    """Return $CLAUDE_CONFIG_DIR as an absolute path, from `environment` or else from this process."""
    value = (os.environ if environment is None else environment).get("CLAUDE_CONFIG_DIR")
    return os.path.abspath(value) if value else None


def is_location_variable(name: str) -> bool:
    """Return whether the environment variable `name` can change the location of our files."""
    return name in ("HOME", "USERPROFILE", "LOCALAPPDATA") or name.startswith(("XDG_", "WIN_PD_"))


def build_home_variables(home: Path) -> dict[str, str]:
    """Return the environment variables that put all of our files, and Claude Code's, under `home`."""
    names = ["HOME", "USERPROFILE", "WIN_PD_OVERRIDE_APPDATA", "WIN_PD_OVERRIDE_LOCAL_APPDATA", "CLAUDE_CONFIG_DIR"]
    return dict.fromkeys([*names, "XDG_CONFIG_HOME", "XDG_STATE_HOME"], str(home))


def make_private_directory(directory: Path) -> Path:
    """Create `directory`, and the state directory if that contains it, with mode 0700. Return `directory`."""
    if directory.is_relative_to(get_state_directory()):
        get_state_directory().mkdir(0o700, parents=True, exist_ok=True)
    directory.mkdir(0o700, parents=True, exist_ok=True)
    return directory


def abbreviate_path(path: str | Path, home: str | None = None) -> str:
    """Return `path` with `~` in place of `home`, which defaults to the user's home directory."""
    home = home or os.path.expanduser("~")
    return f"~{str(path)[len(home) :]}" if home != "/" and f"{path}{os.sep}".startswith(home + os.sep) else str(path)


def _get_macos_directory(name: str) -> Path:
    """Ignore $XDG_*, which platformdirs obeys on macOS: a terminal has those variables, and a launchd job does not."""
    return Path.home() / "Library" / name / _APP_NAME
