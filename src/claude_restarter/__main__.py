"""The entry point of `claude-restarter` and `python -m claude_restarter`."""

import sys

lazy from claude_restarter.cli.main import run_command_line

# With one of these the process runs for long, or forks a monitor, so an upgrade may replace the files that it has not
# imported yet. `doctor` checks that the imports work.
EAGER_ARGUMENTS = {
    "run", "exec", "resume", "enable", "install", "ide", "dashboard", "doctor", "--edit", "--follow", "-f",
}  # fmt: skip


def main() -> None:
    """Run the command line. Importing is most of a short command's time, so that imports only what it uses."""
    # Python 3.14 lacks the mode, and is the latest that the Windows tests can install.
    if EAGER_ARGUMENTS.isdisjoint(sys.argv[1:]) and hasattr(sys, "set_lazy_imports"):
        sys.set_lazy_imports_filter(_should_import_lazily)
        sys.set_lazy_imports("all")
    run_command_line()


def _should_import_lazily(importer_name: str | None, *_: object) -> bool:
    """A third-party library may depend on the side effects of its imports."""
    package_name = (importer_name or "").partition(".")[0]
    return package_name == "claude_restarter" or package_name in sys.stdlib_module_names


if __name__ == "__main__":
    main()
