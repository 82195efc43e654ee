"""The `ddl` command line: argument parsing and Hydra configuration."""
