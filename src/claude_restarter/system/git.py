"""The git checkout of a directory, which is found without running git, and the commits that were made in it."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from claude_restarter.errors import RestarterError
from claude_restarter.system import processes

GIT_TIMEOUT_SECONDS = 5
MAX_REFLOG_COUNT = 2000
_REFLOG_ENTRY = re.compile(r"HEAD@\{(?P<at>\d+)\}\0(?P<action>[^\0]*)\0(?P<hash>\w+)\0(?P<subject>.*)")
_COMMIT_ACTION = re.compile(r"commit|cherry-pick|revert|merge [^:]*: Merge made")


class GitError(RestarterError):
    """git could not list the commits."""


class Commit(Struct, frozen=True):
    """A commit that was made at the Unix time `at`."""

    hash: str
    subject: str
    at: float


class Checkout(Struct, frozen=True):
    """A git working tree."""

    root: Path
    repository: Path  # The main git directory, which a repository's worktrees and submodules share.


def find_checkout(directory: Path) -> Checkout | None:
    """Return the checkout that contains the resolved path `directory`. Dotfiles in the home directory are none."""
    home = Path(os.path.realpath(Path.home()))
    for root in (directory, *directory.parents):
        if root != home and os.path.exists(root / ".git"):
            return Checkout(root, _find_main_git_directory(root / ".git"))
    return None


def list_commits(directory: str, time_ranges: list[tuple[float, float]]) -> list[Commit]:
    """Return the commits that were made in the checkout of `directory` within `time_ranges`, oldest first.

    The reflog has those of every branch, and neither those of another worktree nor those that were pulled.
    """
    if find_checkout(Path(os.path.realpath(directory))) is None:
        raise GitError("its directory is in no git repository")
    options = "--walk-reflogs", "--no-show-signature", "--date=unix", "--encoding=UTF-8", "--ignore-missing"
    argv = ["git", "log", *options, f"--max-count={MAX_REFLOG_COUNT}", "--format=%gd%x00%gs%x00%H%x00%s", "HEAD", "--"]
    environment = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
    try:
        output = processes.run_command(argv, GIT_TIMEOUT_SECONDS, cwd=directory, env=environment)
    except (OSError, subprocess.SubprocessError) as error:
        raise GitError("git is not installed" if isinstance(error, FileNotFoundError) else "git log failed") from error
    commits, was_included = list[Commit](), False
    for entry in filter(None, map(_REFLOG_ENTRY.fullmatch, reversed(output.decode(errors="replace").split("\n")))):
        at, action = float(entry["at"]), entry["action"]
        is_included = bool(_COMMIT_ACTION.match(action)) and any(start <= at <= end for start, end in time_ranges)
        if is_included and was_included and action.startswith("commit (amend)"):
            commits.pop()
        commits += [Commit(entry["hash"], entry["subject"], at)] * is_included
        was_included = is_included
    return commits


def find_main_root(checkout: Checkout) -> Path:
    """Return the root of the main checkout if `checkout` is a linked worktree, and otherwise its own."""
    with suppress(OSError):
        if (_follow_git_file(checkout.root / ".git") / "commondir").exists():
            return checkout.repository.parent
    return checkout.root


def _find_main_git_directory(git_path: Path) -> Path:
    with suppress(OSError):  # A worktree and a submodule have a file that names their git directory.
        git_path = _follow_git_file(git_path)
        git_path /= os.fsdecode((git_path / "commondir").read_bytes()).strip()
    return Path(re.sub(r"(?<=\.git)[/\\]modules[/\\].*", "", os.path.realpath(git_path)))


def _follow_git_file(git_path: Path) -> Path:
    return git_path.parent / os.fsdecode(git_path.read_bytes()).removeprefix("gitdir:").strip()
