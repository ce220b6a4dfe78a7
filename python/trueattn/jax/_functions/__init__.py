"""Traces score and mask functions, by way of their jaxprs."""
