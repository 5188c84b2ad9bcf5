from tests.support.data import KI, MI, chain, get, put
from tierd.runtime import metrics


def test_metrics_start_at_zero_and_count_each_lookup_and_load_once(start_daemon):
    daemon = start_daemon(disk_size="16Mi")

    def by_tier(name, tiers=("ram", "disk")):
        return [daemon.metric(name, tier=tier) for tier in tiers]

    for name in (
        "lookup_blocks_total",
        "served_blocks_total",
        "corrupt_blocks_total",
        "used_bytes",
    ):
        assert by_tier(name, ("ram", "disk", "peer", "shared")) == [0] * 4
    assert by_tier("capacity_bytes") == [32 * MI, 16 * MI]

    blocks, keys = daemon.client(pod="pod-a").namespace("m", 4 * KI, model="llama"), chain("a", 10)
    put(blocks, keys[:6])
    assert blocks.demote(keys[4:6]) == 2
    daemon.wait_until_written()
    assert by_tier("used_bytes") == [16 * KI, 24 * KI]
    for _ in range(5):
        blocks.lookup(keys, request_id="request-1")
    blocks.locate(keys)
    assert blocks.promote(keys) == get(blocks, keys) == 6
    assert by_tier("lookup_blocks_total", ("ram", "disk", "none")) == [4, 2, 4]
    assert daemon.metric("lookup_misses_total", reason="absent", model="llama") == 4
    assert by_tier("served_blocks_total") == [4, 2]
    assert get(blocks, keys) == 6
    assert by_tier("served_blocks_total") == [10, 2]
    assert daemon.metric("promoted_blocks_total") == daemon.metric("demoted_blocks_total") == 2
    assert daemon.metric("call_seconds_count", op="lookup") == 5
    assert "pod-a" not in daemon.http("/metrics")[1]


def test_model_labels_are_bounded_and_any_name_parses(start_daemon):
    daemon = start_daemon()
    client = daemon.client()
    for number in range(40):
        client.namespace("m", KI, model=f'"\n\\{number}').lookup(chain("a", 1))
    assert daemon.metric("lookup_misses_total", model='"\n\\0') == 1
    assert daemon.metric("lookup_misses_total", model="other") == 8


def test_new_model_takes_the_label_of_one_that_has_gone_quiet(monkeypatch):
    def miss(model):
        metrics.series(metrics.LOOKUP_MISSES, "absent", metrics.model_label(model)).inc()

    def counted(model):
        labels = {"reason": "absent", "model": model}
        return metrics.REGISTRY.get_sample_value("tierd_lookup_misses_total", labels)

    for number in (*range(metrics.MAX_MODELS), 0):
        miss(f"m{number}")
    monkeypatch.setattr(metrics, "_MODEL_IDLE_SECONDS", 0)
    miss("new")
    assert list(map(counted, ("new", "m0", "m1", "m2"))) == [1, 2, None, 1]
    miss("m1")
    assert counted("m1") == 1
