"""Installation: shell rc files, Claude Code's plugin and settings, and the external programs that are required."""
