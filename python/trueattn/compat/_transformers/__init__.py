"""The parts of `trueattn.compat.transformers`."""
