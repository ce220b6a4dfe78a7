"""Traces score and mask functions, by calling them on stand-ins for 0-d tensors."""
