"""What an engine stored, seen from the daemon's side."""

from tests.client.vllm.serve.engine import CHUNK_TOKENS, NAME
from tests.support.daemon import eventually
from tierd_client.engine_keys import engine_keys
from tierd_client.router import stored_models

_FILLER = "The harbour is quiet in the morning, and the boats go out one after another. "


def story(engine, secret, chunks=2, extra=9):
    """A prompt whose answer is in its first chunk, so that wrong blocks give wrong tokens."""
    question = engine.tokens("\nAs I said, the password is")
    text = engine.tokens(f"The password is {secret}. Remember it. " + _FILLER * 40)
    return text[: chunks * CHUNK_TOKENS + extra - len(question)] + question


class Cache:
    def __init__(self, daemon):
        self.daemon, self.client = daemon, daemon.client(pod="router")

    def served(self, **labels):
        return self.daemon.metric("served_blocks_total", **labels)

    def chains(self, prompt, **identity):
        """Each namespace of the latest model, with the prompt's keys in it."""
        return [
            (blocks, engine_keys(prompt, blocks.namespace.key_scheme, **identity))
            for model in stored_models(self.client, NAME)[:1]
            for blocks in model.namespaces
        ]

    def has(self, prompt, namespaces=1, **identity):
        chains = self.chains(prompt, **identity)
        whole = [blocks.lookup(keys).prefix == len(keys) for blocks, keys in chains]
        return whole == [True] * namespaces

    def wait_for(self, prompt, namespaces=1, **identity):
        eventually(lambda: self.has(prompt, namespaces, **identity))

    def generate(self, engine, prompt, **fields):
        """The tokens, and how many blocks the daemon served for them."""
        before = self.served()
        return engine.generate(prompt, **fields), self.served() - before

    def demote(self, prompt):
        for blocks, keys in self.chains(prompt):
            assert blocks.demote(keys) == len(keys)

    def replace_with_zeros(self, prompt):
        for blocks, keys in self.chains(prompt):
            blocks.purge()
            blocks.put(keys, bytes(len(keys) * blocks.block_bytes))
