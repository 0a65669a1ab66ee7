"""Ways to train: the one loop, and the methods built on it."""
