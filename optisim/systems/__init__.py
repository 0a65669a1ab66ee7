"""The five systems. Each folder holds one's settings, optics, model, surrogate, simulated rig, pictures and files."""
