"""Tensors on a TPU reach the kernels through the JAX front end."""
