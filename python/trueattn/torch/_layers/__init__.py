"""The layers' operators. `base` has what they share, and each other module one layer."""
