"""What computes one device's share of a call."""
