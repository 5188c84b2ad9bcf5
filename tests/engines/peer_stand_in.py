"""A stand-in for a second node: lookups say that whatever the daemon has is on a peer."""

from tierd_client.blocks import Blocks


def answer_as_peer(monkeypatch):
    """Returns the keys that get promoted."""
    lookup, promote, promoted = Blocks.lookup, Blocks.promote, []

    def relabelled(*arguments, **named):
        found = lookup(*arguments, **named)
        return found._replace(tiers=[tier and "peer" for tier in found.tiers])

    def noted(blocks, keys, **named):
        promoted.extend(keys)
        return promote(blocks, keys, **named)

    monkeypatch.setattr(Blocks, "lookup", relabelled)
    monkeypatch.setattr(Blocks, "promote", noted)
    return promoted
