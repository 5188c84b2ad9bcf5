"""Engines with several ranks: on two nodes, in a pipeline, as replicas, and of different sizes."""

import os
import secrets
import subprocess

import pytest

from tests.client.vllm.serve.engine import CHUNK_TOKENS
from tests.client.vllm.shapes.cluster import loaded, tierd, wait_for_port
from tests.support.daemon import eventually, free_port

PIPELINE = "--pipeline-parallel-size=2"
SMALL_CHUNKS = tierd(chunk_bytes=3 << 19)  # A stage has half of the layers.


def with_nnodes(cluster, nodes):
    flags = PIPELINE, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    cluster.engine(nodes[1].daemon, SMALL_CHUNKS, *flags, "--node-rank=1", "--headless")
    return cluster.engine(nodes[0].daemon, SMALL_CHUNKS, *flags, "--node-rank=0")


def with_ray(cluster, nodes):
    port = free_port()
    shared = {"RAY_USAGE_STATS_ENABLED": "0", "TORCHDYNAMO_DISABLE": "1"}
    shared["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    head = "--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={cluster.folder}"
    for node, flags in zip(nodes, [head, [f"--address=127.0.0.1:{port}"]]):
        cluster.process(
            *("ray", "start", "--block", "--node-ip-address=127.0.0.1", "--disable-usage-stats"),
            *("--num-gpus=1", "--num-cpus=1", "--object-store-memory=100000000", *flags),
            env=os.environ | shared | {"TIERD_ADDRESS": node.daemon.address},
            stdout=subprocess.DEVNULL,
        )
        wait_for_port(port)
    flags = PIPELINE, "--distributed-executor-backend=ray"
    variables = {"RAY_ADDRESS": f"127.0.0.1:{port}", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    return cluster.engine(nodes[0].daemon, SMALL_CHUNKS, *flags, **shared, **variables)


class TestPipelineOnTwoNodes:
    start = staticmethod(with_nnodes)

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, cluster, nodes):
        engine = cls.start(cluster, nodes).ready()
        engine.wait_until_connected()
        return engine

    @staticmethod
    def stored(engine, nodes, prompt, expected, **fields):
        assert engine.generate(prompt, **fields) == expected
        for node in nodes:
            node.wait_for(prompt)

    @staticmethod
    def served(engine, nodes, prompt, expected):
        before = [node.served() for node in nodes]
        assert engine.generate(prompt) == expected
        return [node.served() - each for node, each in zip(nodes, before)]

    def test_each_rank_uses_its_own_daemon(self, engine, nodes, tell):
        prompt, expected = tell("two stages")
        self.stored(engine, nodes, prompt, expected)
        assert {node.chains(prompt)[0][0].name[-4:] for node in nodes} == {"0of2", "1of2"}
        assert self.served(engine, nodes, prompt, expected) == [2, 2]
        nodes[1].demote(prompt)
        assert self.served(engine, nodes, prompt, expected) == [2, 2]
        nodes[1].replace_with_zeros(prompt)
        assert engine.generate(prompt) != expected

    @pytest.mark.parametrize("lacking", [0, 1])
    def test_a_prompt_hits_only_if_all_have_it(self, engine, nodes, tell, lacking):
        prompt, expected = tell(f"node {lacking} forgets")
        self.stored(engine, nodes, prompt, expected)
        nodes[lacking].chains(prompt)[0][0].purge()
        before = loaded(engine)
        assert self.served(engine, nodes, prompt, expected) == [0, 0]
        assert loaded(engine) == before
        nodes[lacking].wait_for(prompt)
        assert self.served(engine, nodes, prompt, expected) == [2, 2]

    def test_a_pin_reaches_every_node(self, engine, nodes, tell):
        hint = {"tierd": {"keep_seconds": 600}}
        self.stored(engine, nodes, *tell("kept"), kv_transfer_params=hint)
        eventually(lambda: all(node.client.status().pinned_bytes for node in nodes))

    def test_it_outlives_the_other_nodes_daemon(self, engine, nodes, tell):
        prompt, expected = tell("the far daemon dies")
        self.stored(engine, nodes, prompt, expected)
        nodes[1].daemon.wait_until_written()
        nodes[1].daemon.kill()
        assert nodes[0].generate(engine, prompt) == (expected, 0)
        assert engine.metric("tierd_connected") == 0
        nodes[1].daemon.start()
        engine.wait_until_connected()
        assert self.served(engine, nodes, prompt, expected) == [2, 2]


@pytest.mark.long
class TestPipelineUnderRay(TestPipelineOnTwoNodes):
    start = staticmethod(with_ray)


@pytest.mark.long
class TestPipelineOnOneNode:
    def test_it_hits(self, cluster, nodes, tell):
        node, (prompt, expected) = nodes[0], tell("one node")
        engine = cluster.engine(node.daemon, SMALL_CHUNKS, PIPELINE).ready()
        assert engine.generate(prompt) == expected
        node.wait_for(prompt, namespaces=2)
        assert node.generate(engine, prompt) == (expected, 4)


class TestDataParallel:
    def test_the_ranks_share_their_blocks(self, cluster, nodes, tell):
        node, flags = nodes[0], ("--data-parallel-size=2", "--api-server-count=1")
        engine = cluster.engine(node.daemon, None, *flags).ready()
        for first, second in ("0", "1"), ("1", "0"):
            prompt, expected = tell(f"from replica {first}")
            assert engine.generate(prompt, headers={"X-data-parallel-rank": first}) == expected
            node.wait_for(prompt)
            hit = node.generate(engine, prompt, headers={"X-data-parallel-rank": second})
            assert hit == (expected, 2)
            tokens = engine.metric("external_prefix_cache_hits_total", engine=second)
            assert tokens == 2 * CHUNK_TOKENS


class TestAcrossSizes:
    def test_one_rank_and_three_load_what_the_other_stored(self, cluster, nodes, tell):
        node, config = nodes[0], tierd(weights_id="smol", across_tp_sizes=True, chunk_bytes=1 << 20)
        engines = [
            cluster.engine(node.daemon, config, f"--tensor-parallel-size={n}") for n in (1, 3)
        ]
        for writer, reader in engines, engines[::-1]:
            prompt, expected = tell(f"stored by {engines.index(writer)}")
            assert writer.ready().generate(prompt) == expected
            node.wait_for(prompt, namespaces=3)
            assert node.generate(reader.ready(), prompt) == (expected, 2 * 3)
        node.replace_with_zeros(prompt)
        assert reader.generate(prompt) != expected
