"""tierd inside MultiConnector, beside connectors of vLLM's own."""

import shutil

import pytest

from tests.client.vllm.serve.engine import CHUNK_TOKENS
from tests.client.vllm.shapes.cluster import loaded, multi, tierd
from tests.support.daemon import eventually, free_port

ORDERS = ["tierd first", pytest.param("tierd last", marks=pytest.mark.long)]


def ordered(order, other):
    return (tierd(), other) if order == "tierd first" else (other, tierd())


@pytest.mark.parametrize("order", ORDERS, scope="class")
class TestBesideACache:
    """The other connector keeps whole prompts in files, and logs each load."""

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, cluster, nodes, order):
        options = {"shared_storage_path": str(cluster.folder / "files")}
        other = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
        children = ordered(order, other | {"kv_connector_extra_config": options})
        with type(cluster)() as own:
            yield own.engine(nodes[0].daemon, multi(*children)).ready()

    def test_one_of_them_loads_each_prompt(self, engine, cluster, nodes, tell, order):
        def run():
            """The blocks that tierd served, and the loads of the other connector."""
            before = engine.log.count("Inject KV cache"), loaded(engine)
            tokens, served = node.generate(engine, prompt)
            assert (tokens, loaded(engine) - before[1]) == (expected, 2 * CHUNK_TOKENS)
            return served, engine.log.count("Inject KV cache") - before[0]

        (prompt, expected), node = tell(f"both with {order}"), nodes[0]
        assert engine.generate(prompt) == expected
        node.wait_for(prompt)
        assert run() == ((2, 0) if order == "tierd first" else (0, 1))
        files = (cluster.folder / "files").rename(cluster.folder / "away")
        assert run() == (2, 0)
        shutil.copytree(files, cluster.folder / "files", dirs_exist_ok=True)
        shutil.rmtree(files)
        node.chains(prompt)[0][0].purge()
        assert run() == (0, 1)
        assert engine.metric("tierd_connected") == 1

    def test_a_failed_load_recomputes(self, engine, cluster, nodes, tell, order):
        (prompt, expected), node = tell(f"damaged with {order}"), nodes[0]
        assert engine.generate(prompt) == expected
        node.wait_for(prompt)
        node.demote(prompt)
        shutil.rmtree(cluster.folder / "files")
        with node.daemon.fault("hung"):
            assert node.generate(engine, prompt) == (expected, 0)
        assert engine.metric("tierd_errors_total", operation="load") == 1


@pytest.mark.long
@pytest.mark.parametrize("order", ["tierd first", "tierd last"])
def test_beside_nixl_the_prefiller_loads_from_tierd_and_the_decoder_from_nixl(
    cluster, nodes, tell, order
):
    """This is llm-d's set-up, whose policy for a failed load is `fail`."""

    def start(node, role):
        nixl = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
        config = multi(*ordered(order, nixl), kv_load_failure_policy="fail")
        ports = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        return cluster.engine(node.daemon, config, **ports)

    (a, b), (prompt, expected) = nodes, tell("through nixl")
    engines = prefiller, decoder = start(a, "kv_producer"), start(b, "kv_consumer")
    for engine in engines:
        engine.ready().wait_until_connected()
    proxy = cluster.proxy(*engines)
    for turn in (1, 2):
        assert decoder.generate(prompt, url=proxy) == expected
        assert decoder.metric("nixl_bytes_transferred_count") == turn
        assert loaded(decoder) >= turn * (len(prompt) - 1)
        assert (a.served(), b.served()) == (2 * (turn - 1), 0)
        for node in nodes:  # The decoder stores it too, since its prefiller has the same weights.
            node.wait_for(prompt)
        eventually(lambda: prefiller.complete([1], max_tokens=1) and not prefiller.forget())
    assert b.generate(decoder, prompt) == (expected, 2)
