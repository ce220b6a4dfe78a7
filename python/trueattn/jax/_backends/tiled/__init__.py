"""What the XLA and the Pallas back end share: everything but the walk over the tiles."""
