"""Compares this package with the npm package, both with default settings."""

import subprocess
import sys
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from shutil import which
from typing import NamedTuple

from support.sandbox import Sandbox

NPM_PACKAGE = "claude-restarter@0.3.0"
NODE_MAJOR_VERSION = 26


class ComparisonRow(NamedTuple):
    name: str
    npm_value: float
    restarter_value: float
    target_ratio: float | None = None


def install_npm_package(directory, package):
    """Install `package`, given as NAME@VERSION, and return the path of its executable NAME."""
    node_version = subprocess.check_output(["node", "--version"], text=True).strip()
    if not node_version.startswith(f"v{NODE_MAJOR_VERSION}."):
        sys.exit(f"the benchmark needs Node.js {NODE_MAJOR_VERSION}, got {node_version}")
    subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--prefix", directory, package], check=True)
    return Path(directory, "node_modules/.bin", package.partition("@")[0]).resolve()


@contextmanager
def create_tool_sandbox(tool, npm_cli):
    """Yield a sandbox with `tool` installed. Any value but "npm", "ours" and "disabled" installs nothing."""
    with Sandbox() as sandbox:
        (sandbox.home / ".claude-restarter.json").unlink()
        (sandbox.bin_directory / "node").symlink_to(which("node"))
        if tool == "npm":
            assert sandbox.run_command("node", npm_cli, "install").returncode == 0
        if tool in ("ours", "disabled"):
            sandbox.run_cli("install")
        if tool == "disabled":
            sandbox.run_cli("disable")
        yield sandbox


def print_comparison(row_groups):
    """Print the table of `row_groups`, and return whether every ratio meets its target."""
    print(f"{'':58}{'npm':>8}{'ours':>8}{'ratio':>8}{'at most':>9}", flush=True)
    meets_targets = True
    for name, npm_value, restarter_value, target_ratio in chain(*row_groups):
        exceeds_target = target_ratio is not None and restarter_value / npm_value > target_ratio
        columns = f"{npm_value:8.1f}{restarter_value:8.1f}{restarter_value / npm_value:8.3f}{target_ratio or '':>9}"
        print(f"{name:58}{columns}{'  missed' * exceeds_target}", flush=True)
        meets_targets &= not exceeds_target
    return meets_targets
