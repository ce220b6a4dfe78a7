"""The checks behind `python -m trueattn`. They need no framework, and no NumPy."""
