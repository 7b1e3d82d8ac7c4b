"""Processes, locks, files, polling and the desktop. Nothing here depends on Claude Code."""
