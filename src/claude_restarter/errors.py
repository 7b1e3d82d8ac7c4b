"""The base class of the errors that users see, and the exit codes."""

EXIT_FAILURE = 1
EXIT_USAGE = 2
EXIT_UNFINISHED = 3
EXIT_GAVE_UP = 75  # EX_TEMPFAIL
NO_TMUX_ON_WINDOWS = "a pane needs tmux, which runs on Windows only in WSL"


class RestarterError(Exception):
    """An error whose message is printed without a traceback, before the command exits with `exit_code`."""

    def __init__(self, message: str, exit_code: int = EXIT_FAILURE) -> None:
        super().__init__(message)
        self.exit_code = exit_code
