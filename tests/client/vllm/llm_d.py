"""A model of llm-d's router, fed with vLLM's real ZMQ frames.

Its rules are those of pkg/kvevents and pkg/kvcache in llm-d-router v0.10, with the in-memory index
and the engine's block size. It takes its weights from the example manifest. It leaves out the
index's size limits, and the pause after a failed replay.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

import msgspec
import yaml
import zmq

from tests.support.tools import EXAMPLES

_INDEXED = ("full_attention", "mla_attention", "sink_full_attention")
_END = (-1).to_bytes(8, signed=True)


def example_weights():
    text = (EXAMPLES / "llm-d.yaml").read_text()
    (found,) = (each for each in yaml.safe_load_all(text) if each["kind"] == "ConfigMap")
    plugins = {each["type"]: each for each in yaml.safe_load(*found["data"].values())["plugins"]}
    indexer = plugins["precise-prefix-cache-producer"]["parameters"]["indexerConfig"]
    return {each["name"]: each["weight"] for each in indexer["kvCacheBackendConfigs"]}


def events_config(folder, pod, model, replay=True):
    """Without `replay`, it is the example's. With it, a test can subscribe after the events."""
    return {
        "enable_kv_cache_events": True,
        "endpoint": f"ipc://{folder}/{pod}.events",
        "replay_endpoint": f"ipc://{folder}/{pod}.replay" if replay else None,
        "topic": f"kv@{pod}@{model}",
    }


@dataclass
class _Subscription:
    """The router credits the pod that it dialled, and takes only the model from a topic."""

    pod: str
    live: zmq.Socket
    replay_endpoint: str | None
    sequence: int = 0


class Router:
    def __init__(self, block_size):
        self.events = []
        self._size, self._weights = block_size, example_weights()
        self._holders = defaultdict(set)  # (pod, tier, group), by the router's own key
        self._keys = {}  # by the engine's hash
        self._references = Counter()
        self._kinds = {}  # by (pod, group)
        self._context, self._pods = zmq.Context(), {}

    def subscribe(self, config):
        """Again after a restart. It forgets nothing, like a router that did not see the pod go."""
        pod, live = config["topic"].split("@")[1], self._context.socket(zmq.SUB)
        live.subscribe("kv@")
        with live.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED) as connected:
            live.connect(config["endpoint"])
            assert connected.poll(30_000)
            live.disable_monitor()
        if pod in self._pods:
            self._pods[pod].live.close(0)
        self._pods[pod] = _Subscription(pod, live, config["replay_endpoint"])
        if config["replay_endpoint"]:
            self._replay(self._pods[pod])

    def close(self):
        self._context.destroy(0)

    def score(self, pod, tokens, model, salt=None):
        for subscription in self._pods.values():
            while subscription.live.poll(0):
                if not self._receive(subscription, *subscription.live.recv_multipart()):
                    self._replay(subscription)
        total = 0
        for key in self._chain(model, tokens, [[salt] if salt else None]):
            tiers = [tier for holder, tier, _ in self._holders[key] if holder == pod]
            if not tiers:
                break
            total += max(self._weights[tier] for tier in tiers)
        return round(total, 6)

    def most_references(self):
        """To one of tierd's blocks."""
        counts = (count for (entry, _), count in self._references.items() if entry[1] != "gpu")
        return max(counts, default=0)

    def _replay(self, subscription):
        """If the engine no longer has the next batch, the router forgets the pod and needs all."""
        with self._context.socket(zmq.DEALER) as replay:
            replay.linger = 0
            replay.connect(subscription.replay_endpoint)
            replay.send_multipart([b"", subscription.sequence.to_bytes(8)])
            while True:
                assert replay.poll(30_000)
                _, *frames = replay.recv_multipart()
                if frames[1] == _END:
                    return
                if not self._receive(subscription, *frames):
                    self._clear(None, (subscription.pod,), None)
                    subscription.sequence = 0
                    return

    def _receive(self, subscription, topic, sequence, payload):
        """False at a gap. A router without a replay socket does not look for gaps."""
        if subscription.replay_endpoint and int.from_bytes(sequence) != subscription.sequence:
            return int.from_bytes(sequence) < subscription.sequence
        subscription.sequence += 1
        pod, model = subscription.pod, topic.decode().split("@")[2]
        for event in msgspec.msgpack.decode(payload)[1]:
            self.events.append(event)
            entry = pod, (event.get("medium") or "gpu").lower(), event.get("group_idx")
            rules = {"BlockStored": self._store, "BlockRemoved": self._remove}
            (rules | {"AllBlocksCleared": self._clear})[event["type"]](event, entry, model)
        return True

    def _indexed(self, event, entry):
        """An event that names a KV group counts only if the group is known as full attention."""
        pod, _, group = entry
        if kind := event.get("kv_cache_spec_kind"):
            self._kinds[pod, group] = kind
        return group is None or self._kinds.get((pod, group)) in _INDEXED

    def _store(self, event, entry, model):
        hashes, tokens = list(map(_short, event["block_hashes"])), event["token_ids"]
        assert type(event["block_size"]) is int and all(0 <= each < 1 << 32 for each in tokens)
        parent = event["parent_block_hash"] and _short(event["parent_block_hash"])
        if not self._indexed(event, entry) or (parent and parent not in self._keys):
            return
        if tokens:
            start = self._keys[parent] if parent else event["lora_name"] or model
            keys = list(self._chain(start, tokens, event.get("extra_keys") or []))
            self._keys.update(zip(hashes, keys, strict=True))
        elif not (keys := [self._keys[each] for each in hashes if each in self._keys]):
            return
        for key in keys:
            self._holders[key].add(entry)
        self._references.update((entry, each) for each in hashes)

    def _remove(self, event, entry, _):
        if not self._indexed(event, entry):
            return
        for each in map(_short, event["block_hashes"]):
            if (count := self._references.pop((entry, each), 0)) > 1:
                self._references[entry, each] = count - 1
            elif each in self._keys:
                self._holders[self._keys[each]].discard(entry)
                if not self._holders[self._keys[each]]:
                    del self._keys[each]

    def _clear(self, _, entry, __):
        """It leaves the hashes known."""
        for holders in self._holders.values():
            holders -= {each for each in holders if each[0] == entry[0]}
        for each in [each for each in self._references if each[0][0] == entry[0]]:
            del self._references[each]

    def _chain(self, key, tokens, extra_keys):
        for at in range(len(tokens) // self._size):
            extra = tuple(extra_keys[at] or ()) if at < len(extra_keys) else ()
            yield (key := hash((key, *tokens[at * self._size : (at + 1) * self._size], extra)))


def _short(value):
    return int.from_bytes(value[-8:]) if isinstance(value, bytes) else value
