"""Everything that is stored: the SQLite database, the config file and the logs."""
