"""Encryption keys, and a search of what the tiers have stored."""

import base64
from hashlib import sha256

from tests.support.daemon import eventually
from tests.support.data import content


def key_file(folder, name):
    """The same name always gives the same key, so that the samples can be read."""
    (path := folder / f"{name}.key").write_bytes(base64.b64encode(sha256(name.encode()).digest()))
    return path


def with_keys(folder, current, *old, strict=False):
    """The settings of a daemon with these keys. `current` is None for clear text."""
    listed = ", ".join(str(key_file(folder, name)) for name in old)
    return {
        "encryption_key_file": key_file(folder, current) if current else "off",
        "encryption_old_key_files": f"[{listed}]" if old else "off",
        "encryption_refuse_clear_text": "on" if strict else "off",
    }


def tier_status(daemon, name):
    with daemon.client() as client:
        return next(
            each for each in client.status().tiers if each.tier == {"disk": 3, "shared": 5}[name]
        )


def wait_until_clean(daemon):
    """Until the disk has no old block, and nothing to wipe."""
    eventually(lambda: not (now := tier_status(daemon, "disk")).old_blocks + now.unwiped_bytes, 60)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def secrets_of(blocks, keys, *labels):
    """What must not be found of these blocks, by what it is."""
    found = {label: label.encode() for label in (blocks.name, *labels)}
    for at, key in enumerate(keys):
        block = content(blocks, [key])
        found |= {f"key {at}": key, f"hex key {at}": key.hex().encode()}
        found |= {f"start {at}": block[:32], f"end {at}": block[-32:]}
    return found


def findable(folder, secrets):
    """Which kinds of secret are in any file's name or bytes."""
    stored = b"".join(bytes(path) + data for path, data in files_in(folder).items())
    return {what.rstrip(" 0123456789") for what, secret in secrets.items() if secret in stored}
