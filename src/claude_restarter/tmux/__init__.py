"""tmux panes and servers. The submodules need POSIX."""

from msgspec import Struct


class PaneTarget(Struct, frozen=True, tag="pane"):
    """The pane in which a session runs. Pane ids start again in each server, so all three ids are checked."""

    tmux_path: str
    socket_path: str
    server_pid: int
    pane_id: str
    tty: str
    is_private: bool  # We started the server, for this session alone.

    @classmethod
    def from_environment(cls, tmux_path: str, tty: str, environment: dict[str, str], is_private: bool) -> PaneTarget:
        """Return the pane on `tty` in which tmux started a process with `environment`."""
        socket_path, server_pid, _ = environment["TMUX"].rsplit(",", 2)
        return cls(tmux_path, socket_path, int(server_pid), environment["TMUX_PANE"], tty, is_private)
