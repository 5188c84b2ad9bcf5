"""The adapter for llama.cpp, which `tierd llama` runs. It has no Python interface for users.

`process` starts the user's `llama-server` on a private socket, and `proxy` serves its HTTP API in
front of it. Once the model is loaded, `setup` reads the server's `flags` and learns the layout of
its saved `state`. From then on, `completions` takes each `prompt` to one of the `slots`, and
`cache` moves that slot's state to and from `storage` in tierd. `upstream` has the calls to the
server, and `run` starts and ends all of these.
"""
