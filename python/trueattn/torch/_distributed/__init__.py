"""Attention across ranks: DTensors, rings, and errors that reach all of them."""
