"""Parsers for Claude Code's formats. This package does no I/O."""
