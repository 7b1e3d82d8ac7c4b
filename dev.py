"""Installs the dependencies of a development task, then runs it.

python3 dev.py demo
python3 dev.py test [PYTEST ARGS]
python3 dev.py test-quick [PYTEST ARGS]           # without the end-to-end tests
python3 dev.py test-with VERSION [PYTEST ARGS]    # the tests that run Claude Code, with that version or `latest`
python3 dev.py test-windows [PYTEST ARGS]         # on Windows, or under Wine; see docs/windows.md
python3 dev.py benchmark [ARGS]
python3 dev.py screenshots [DIRECTORY]            # the pictures in docs/, or every variant in DIRECTORY
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
IS_WINDOWS = sys.platform == "win32"
VENV_DIRECTORY = ROOT / ".venv"
BIN_DIRECTORY = VENV_DIRECTORY / ("Scripts" if IS_WINDOWS else "bin")
LOCK_FILE = ROOT / "requirements.lock"
NODE_BIN_DIRECTORY = ROOT / "node_modules" / ".bin"
OLDEST_MOD_CLAUDE_VERSION = "2.1.287"
WINDOWS_CLAUDE_VERSION = "2.1.361"
PYTEST_TESTS_FAILED = 1
# For each task: the programs that it requires, and the system package that provides each.
TEST_PROGRAMS = {"ps": "procps"} | {name: name for name in ("tmux", "zsh", "fish", "npm", "git", "shellcheck")}
REQUIRED_PROGRAMS = {
    "demo": {"tmux": "tmux"},
    "test": TEST_PROGRAMS,
    "test-quick": TEST_PROGRAMS,
    "test-with": TEST_PROGRAMS,
    "test-windows": {"npm": "npm"} | ({"pwsh": "PowerShell 7"} if IS_WINDOWS else {}),
    "screenshots": {"git": "git"},
    "benchmark": TEST_PROGRAMS,
}


def run_command(*command, **options):
    """Run `command`, by default in the repository's root, and exit with its exit code if it fails."""
    if exit_code := subprocess.run(command, **{"cwd": ROOT} | options).returncode:
        sys.exit(exit_code)


def is_venv_current():
    """Return whether `.venv` has pip and was created by this minor version of Python."""
    if not shutil.which("pip", path=BIN_DIRECTORY):
        return False
    return (
        f"version = {sys.version_info.major}.{sys.version_info.minor}." in (VENV_DIRECTORY / "pyvenv.cfg").read_text()
    )


def install_missing_programs(packages_by_program):
    """Install the system package of each program in `packages_by_program` that is not on PATH."""
    missing_packages = [package for program, package in packages_by_program.items() if not shutil.which(program)]
    if not missing_packages:
        return
    script = "import sys, claude_restarter.install.programs as p; print(p.build_install_command(*sys.argv[1:]) or '')"
    command = subprocess.check_output([BIN_DIRECTORY / "python", "-c", script, *missing_packages], text=True).strip()
    if not command:
        sys.exit(f"could not find a package manager; install these first: {' '.join(missing_packages)}")
    print(f"Installing missing packages: {command}", flush=True)
    run_command("sh", "-c", command)


def download_claude(version, system=sys.platform):
    """Install Claude Code `version` from npm's package for `system`, and return the path of its executable."""
    machine = platform.machine().lower()
    machine = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64"}.get(machine, machine)
    package, directory = f"@anthropic-ai/claude-code-{system}-{machine}", VENV_DIRECTORY / "claude" / system / version
    options = "--silent", "--ignore-scripts", "--no-save", "--force"  # --force allows another platform's package.
    run_command(shutil.which("npm"), "install", *options, "--prefix", directory, f"{package}@{version}")
    return directory / "node_modules" / package / ("claude.exe" if system == "win32" else "claude")


def run_windows_tests(*arguments):
    """Run tests/windows with pytest's `arguments`, natively or under Wine."""
    claude_path = download_claude(WINDOWS_CLAUDE_VERSION, "win32")
    # The fixtures of the other tests need POSIX.
    arguments = ["--confcutdir=tests/windows", "--override-ini=testpaths=tests/windows", *arguments]
    if IS_WINDOWS:
        run_command(BIN_DIRECTORY / "pytest", *arguments, env=os.environ | {"CLAUDE_UNDER_TEST": str(claude_path)})
    else:
        sys.path.append(str(ROOT / "tests"))
        from windows import wine

        sys.exit(wine.run_pytest(arguments, claude_path))


def run_linters():
    """Check the Python, shell and TypeScript files. `tsc` needs Claude Code, so tests/install runs it."""
    run_command(BIN_DIRECTORY / "ruff", "check")
    run_command(BIN_DIRECTORY / "ruff", "format", "--check")
    run_command(BIN_DIRECTORY / "mypy")
    run_command(BIN_DIRECTORY / "mypy", "--platform", "win32", "--cache-dir", ".mypy_cache/win32")
    run_command("shellcheck", ROOT / ".ci" / "run", *ROOT.glob("shell/*.sh"), *ROOT.glob("src/*/plugin/*.sh"))
    run_command(shutil.which("npm"), "ci", "--loglevel=error", "--engine-strict", "--ignore-scripts", "--no-audit")
    run_command(NODE_BIN_DIRECTORY / "biome", "ci", "--error-on-warnings")


def run_pytest(*arguments, **options):
    """Run pytest in parallel with `arguments`. `options` are passed to `subprocess.run`.

    The end-to-end tests race a real Claude Code, so under that load one can lose. What failed is run once more, alone.
    """
    # Most tests spend their time sleeping, so there are more workers than cores.
    parallel_options = f"--numprocesses={min(3 * (os.cpu_count() or 1), 12)}", "--dist=worksteal", "--cache-clear"
    command = [BIN_DIRECTORY / "pytest", *arguments]
    exit_code = subprocess.run([*command, *parallel_options], cwd=ROOT, **options).returncode
    if exit_code == PYTEST_TESTS_FAILED:
        run_command(*command, "--last-failed", "--last-failed-no-failures=all", "--exitfirst", **options)
    elif exit_code:
        sys.exit(exit_code)


def main(task="", *arguments):
    """Set up `.venv` and the system packages for `task`, then run it with `arguments`."""
    if task not in REQUIRED_PROGRAMS or (task == "test-with" and not arguments):
        sys.exit(__doc__)
    if sys.version_info < (3, 15):
        command = shlex.join(["uv", "run", "--no-project", "--python", "3.15", "dev.py", task, *arguments])
        sys.exit(f"dev.py needs Python 3.15, got {platform.python_version()}; uv downloads it: {command}")
    if not is_venv_current():
        venv.create(VENV_DIRECTORY, clear=True, with_pip=True, symlinks=not IS_WINDOWS)
    print(f"Installing the package into {VENV_DIRECTORY}", flush=True)
    packages = {"demo": ["."], "test-windows": [".", "pytest"]}.get(task, [".[test]"])
    run_command(BIN_DIRECTORY / "python", "-m", "pip", "install", "--quiet", "--constraint", LOCK_FILE, *packages)
    install_missing_programs(REQUIRED_PROGRAMS[task])
    if task == "demo":
        run_command(BIN_DIRECTORY / "claude-restarter", "demo")
    elif task == "test-with":
        download_claude(OLDEST_MOD_CLAUDE_VERSION)
        pytest_arguments = arguments[1:] or ["tests/e2e", "tests/claude/test_arguments.py"]
        run_pytest(*pytest_arguments, env=os.environ | {"CLAUDE_UNDER_TEST": str(download_claude(arguments[0]))})
    elif task == "test-windows":
        run_windows_tests(*arguments)
    elif task == "benchmark":
        run_command(BIN_DIRECTORY / "python", "-m", "benchmarks", *arguments, cwd=ROOT / "tests")
    elif task == "screenshots":
        run_command(BIN_DIRECTORY / "python", ROOT / "tests" / "screenshots.py", *map(os.path.abspath, arguments))
    elif task == "test-quick":
        run_linters()
        run_command(BIN_DIRECTORY / "pytest", "--numprocesses=auto", "--dist=worksteal", "-m", "not e2e", *arguments)
    else:
        run_linters()
        download_claude(OLDEST_MOD_CLAUDE_VERSION)
        run_pytest(*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
