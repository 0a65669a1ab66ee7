"""Thin Flax modules that hold parameters and call the physics."""
