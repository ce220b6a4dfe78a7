"""How a call is split over a mesh."""
