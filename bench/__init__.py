"""trueattn's benchmark. Run `python -m bench --help` from the root of the repository."""
