"""Key files as people make them, and the records that a keyring encrypts."""

import base64
import codecs
import random
import sys

import pytest

from tests.support.daemon import tierd
from tierd.core.errors import StartError
from tierd.runtime.cipher import Key
from tierd.runtime.keyring import Keyring, UnknownKey

RAW = b"\n\xfb\xff\xfe" + random.Random(0).randbytes(59) + b" "  # The ends look like white space.
TEXT = base64.b64encode(RAW)


def load(tmp_path, content):
    (path := tmp_path / "key").write_bytes(content)
    return Keyring.load(path, (), True)


@pytest.mark.parametrize(
    "content",
    [
        RAW,
        TEXT,
        TEXT + b"\n",
        TEXT.rstrip(b"="),
        base64.urlsafe_b64encode(RAW),
        base64.encodebytes(RAW).replace(b"\n", b"\r\n"),
        codecs.BOM_UTF8 + b"\r\n  " + TEXT + b"\r\n\r\n",
    ],
)
def test_every_way_to_save_a_key_gives_the_same_key(tmp_path, content):
    assert load(tmp_path, content).current.id == Key(RAW).id != Key(RAW.strip()).id


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "a key of 0 bytes"),
        (RAW[:31], "a key of 31 bytes"),
        (base64.b64encode(RAW[:31]), "a key of 31 bytes"),
        (b"Error: the secret could not be found, so this is no key", "not base64"),
        (TEXT.decode().encode("utf-16"), "UTF-16"),
        (RAW * 100, "over 4096 bytes"),
    ],
)
def test_file_that_is_no_key_is_refused_and_not_shown(tmp_path, content, cause):
    with pytest.raises(StartError, match=f"encryption.key_file, .*{cause}") as refusal:
        load(tmp_path, content)
    assert "secret could" not in str(refusal.value) and TEXT[:8].decode() not in str(refusal.value)


def test_check_names_a_missing_file_and_a_setting_that_cannot_work(tmp_path):
    result = tierd("serve", "--check", "--encryption-old-key-files", tmp_path / "absent")
    assert result.returncode == 1 and "cannot read encryption.old_key_files" in result.stderr
    result = tierd("serve", "--check", "--encryption-refuse-clear-text=on")
    assert result.returncode == 1 and "encryption.key_file is not set" in result.stderr


def test_key_without_the_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "tierd.runtime.cipher")
    monkeypatch.setitem(sys.modules, "cryptography.exceptions", None)
    with pytest.raises(StartError, match=r"install tierd\[encryption\]"):
        load(tmp_path, RAW)


def test_record_opens_only_whole_and_with_its_key_and_label():
    old, new, text = Key(RAW), Key(RAW[1:]), b"the tenant's name"
    stored, strict = Keyring(old).wrap(b"label", text), Keyring(new, [old], reads_clear=False)
    assert text not in stored and strict.unwrap(b"label", stored) == text
    assert Keyring(new).unwrap(b"label", text) == text
    with pytest.raises(UnknownKey, match=old.id.hex()):
        Keyring(new).unwrap(b"label", stored)
    flipped = [
        stored[:at] + bytes([stored[at] ^ 1]) + stored[at + 1 :] for at in range(len(stored))
    ]
    for bad in (text, *flipped, *(stored[:at] for at in range(len(stored)))):
        with pytest.raises(ValueError):
            strict.unwrap(b"label", bad)
    with pytest.raises(ValueError):
        strict.unwrap(b"other", stored)


def test_no_two_encryptions_share_a_key_stream():
    """Zeros encrypt to the key stream. A second `Key` stands for another node, or a restart."""
    streams = []
    for batch in (Key(RAW).new_batch("disk") for _ in range(2)):
        for position in range(2):
            streams.append(batch.encryptor(position, b"").update(bytes(16)))
            streams.append(batch.encrypt_record(position, b"", bytes(16))[:16])
    streams.append(Key(RAW).batch("shared", batch.salt).encryptor(0, b"").update(bytes(16)))
    assert len(set(streams)) == 9
