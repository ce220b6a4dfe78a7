"""Attention over a sequence that is split among devices, in terms of no framework.

Arrays go about in dicts whose keys are the C ABI's field names.
"""
