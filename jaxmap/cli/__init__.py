"""The command line: a config file and a table in, a table of fits out."""
