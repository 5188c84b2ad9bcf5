"""Copies blocks between a client's memory and the RAM tier's arena.

Start with windows.py, which every put and get uses. ring.py passes a long transfer through a few
small buffers, gpu.py adds windows in GPU memory, and opener.py maps the windows that clients
attach.
"""
