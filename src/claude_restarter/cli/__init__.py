"""The commands of `claude-restarter`."""
