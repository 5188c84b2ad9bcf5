"""The RAM tier: the arena, and the holds that keep blocks in it."""
