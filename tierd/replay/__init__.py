"""Replays a trace of requests through the eviction policies, to help size the tiers."""
