"""Compares every model type of transformers, built tiny, with itself under eager attention.

python -m tests.python.transformers_sweep [--results FILE] [--again VERDICT] [type ...]
"""
