"""Prompts for the real server, and the ways to tell what tierd did with them."""

import random

import pytest

from tests.support.daemon import eventually
from tierd_client.engine_keys import engine_keys
from tierd_client.router import stored_models

PAGE = 64  # The example's --page-size.
CHUNKS_OF_4 = {"chunk_bytes": 12 << 20}  # A page of this model in float32 takes 2.8 MiB.
_WORDS = "the a miller fox river lantern found lost carried red old under near and then slowly"


def words(server, seed, length):
    """Tokens of a text that is hard to predict, so that the reply depends on all of it."""
    text = " ".join(random.Random(seed).choices(_WORDS.split(), k=length))
    return server.tokens(text)[:length]


def same(reply, expected):
    return reply.tokens == expected.tokens and reply.logprobs == pytest.approx(
        expected.logprobs, abs=1e-3
    )


def stored_reply(server, prompt, page=PAGE):
    """Generates, and waits until the server has stored the pages that it computed."""
    before = server.metric("backuped_tokens_total")
    reply = server.generate(prompt)
    computed = len(prompt) // page * page - reply.cached
    eventually(lambda: server.metric("backuped_tokens_total") >= before + computed, 30)
    return reply


def served(daemon, tier):
    """How many blocks the daemon has sent from this tier: chunks, single pages and page lists."""
    return daemon.metric("served_blocks_total", tier=tier)


def zero_first_chunk(daemon, prompt):
    """Replaces the pages in the prompt's first chunk with zeros, and drops the other chunks."""
    (model,) = stored_models(daemon.client())
    chunks = next(blocks for blocks in model.namespaces if "/kv/" in blocks.name)
    keys, data = engine_keys(prompt, chunks.namespace.key_scheme)[:1], bytearray(chunks.block_bytes)
    assert chunks.get(keys, data) == 1
    labels = data[-4 * 32 :]
    chunks.purge()
    chunks.put(keys, bytes(len(data) - len(labels)) + labels)
