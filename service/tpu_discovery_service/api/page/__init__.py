"""The pages for people: the fleet, each TPU, and the API reference."""
