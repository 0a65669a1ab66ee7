"""Modulators on a bench: registering their camera, their surrogates, and simulated rigs."""
