"""Surrogates of a light-field rig: shaped by the physics, or the paper's network."""
