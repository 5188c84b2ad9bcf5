"""Prefill and decode in two engines on two nodes, with tierd alone between them."""

import json
from urllib.error import HTTPError

import pytest

from tests.client.vllm.serve.engine import CHUNK_TOKENS, NAME
from tests.client.vllm.shapes.cluster import PREFILL, loaded
from tests.support.daemon import eventually


class TestPair:
    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, cluster, fleet_nodes):
        fleet_nodes[0].daemon.set_fault("unlisted")  # So nothing here can come through the index.
        engines = [cluster.engine(node.daemon) for node in fleet_nodes]
        for engine in engines:
            engine.ready().wait_until_connected()
        return *engines, cluster.proxy(*engines)

    @pytest.mark.parametrize("extra", [0, 1, CHUNK_TOKENS - 1])
    def test_the_decoder_computes_less_than_a_chunk(self, pair, fleet_nodes, tell, extra):
        (_, decoder, proxy), (_, b) = pair, fleet_nodes
        prompt, expected = tell(f"{extra} red kites", chunks=3, extra=extra)
        tokens, blocks = loaded(decoder), b.served()
        assert decoder.complete(prompt, url=proxy)["token_ids"] == expected
        assert (loaded(decoder) - tokens, b.served() - blocks) == (3 * CHUNK_TOKENS, 3)

    def test_what_the_prefillers_node_holds_decides_the_reply(self, pair, fleet_nodes, tell):
        (prefiller, decoder, _), (a, _) = pair, fleet_nodes
        prompt, expected = tell("zeroed blocks")
        params = prefiller.reply(prompt, **PREFILL)["kv_transfer_params"]
        a.wait_for(prompt)
        a.replace_with_zeros(prompt)
        assert decoder.generate(prompt, kv_transfer_params=params) != expected

    def test_the_proxy_streams_a_chat_and_passes_errors_on(self, pair, plain):
        _, decoder, proxy = pair
        messages = [{"role": "user", "content": "Count the boats in the harbour. " * 20}]
        body = {"model": NAME, "messages": messages, "temperature": 0, "max_tokens": 8}
        (expected,) = json.loads(plain.ready().call("/v1/chat/completions", body))["choices"]
        before = loaded(decoder)
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        lines = decoder.call("/v1/chat/completions", streamed, url=proxy).splitlines()
        *events, last = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        text = "".join(each["choices"][0]["delta"].get("content") or "" for each in events)
        assert text == expected["message"]["content"]
        assert 0 <= last["usage"]["prompt_tokens"] - (loaded(decoder) - before) < CHUNK_TOKENS
        for wrong, status in (body | {"model": "another"}, 404), ([], 400):
            with pytest.raises(HTTPError) as error:
                decoder.call("/v1/chat/completions", wrong, url=proxy)
            assert error.value.code == status

    @pytest.mark.parametrize("dead", ["node", "prefiller"])
    def test_the_decoder_recomputes_after_a_death(self, pair, fleet_nodes, tell, dead):
        (prefiller, decoder, _), (a, b) = pair, fleet_nodes
        prompt, expected = tell(f"a dead {dead}")
        prefiller.wait_until_connected()
        params = prefiller.reply(prompt, **PREFILL)["kv_transfer_params"]
        if dead == "node":
            a.daemon.kill()
        else:
            prefiller.kill()
            eventually(lambda: len(a.client.status().clients) == 1)
            a.client.purge_tenant()  # Its stores may have been quicker than the signal.
        gave_up = decoder.metric("tierd_skipped_loads_total", reason="prefiller")
        assert b.generate(decoder, prompt, kv_transfer_params=params) == (expected, 0)
        assert decoder.metric("tierd_skipped_loads_total", reason="prefiller") == gave_up + 1
        if dead == "node":
            a.daemon.start()
