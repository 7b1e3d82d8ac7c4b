"""Every decision, as pure functions. No module in this package does I/O or reads a clock."""
