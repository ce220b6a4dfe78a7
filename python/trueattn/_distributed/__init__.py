"""Attention over a sequence that is split among devices, in terms of no framework."""
