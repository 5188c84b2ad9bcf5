"""Knows where blocks are: on this node, in its engines and across the fleet. It holds no bytes."""
