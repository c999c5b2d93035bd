"""The embedding cache detects corrupt files and tolerates a read-only directory."""

import errno

import pytest
import torch
from safetensors.torch import load, save

from knot.config import EncoderConfig
from knot.features.cross_encoder import CrossEncoder
from knot.features.reader import load_reader
from knot.records import Record

RECORD = Record(question="Who built the bridge?", units=["Fog.", "Voss built it."], response="Voss")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return CrossEncoder(EncoderConfig(), load_reader(), cache_dir=tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cache_file(encoder):
    """The only file in the cache of `encoder`, which holds `RECORD`."""
    for path in encoder._cache_dir.rglob("*.safetensors"):
        path.unlink()
    encoder([RECORD])
    [path] = encoder._cache_dir.rglob("*.safetensors")
    return path


def count_encoded(encoder, record):
    initial_count = encoder.encoded_count
    encoder([record])
    return encoder.encoded_count - initial_count


def replace_tensor(name, transform):
    """Return a function that edits a file's tensor and drops its checksum."""

    def update_content(content):
        tensors = load(content)
        return save(tensors | {name: transform(tensors[name])})

    return update_content


CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-5],
    "flipped bit": lambda content: content[:-4] + bytes([content[-4] ^ 1]) + content[-3:],
    "wrong keys": lambda content: save({"other": torch.zeros(3)}),
    "wrong shape": replace_tensor("words", lambda tensor: tensor[1:]),
    "wrong dtype": replace_tensor("embeddings", torch.Tensor.long),
    "NaN": replace_tensor("relevance", lambda tensor: tensor * torch.nan),
}


@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_corrupt_file_is_named_and_recomputed(encoder, cache_file, corrupt, caplog):
    content = cache_file.read_bytes()
    cache_file.write_bytes(corrupt(content))
    assert count_encoded(encoder, RECORD) == 1
    assert cache_file.read_bytes() == content
    assert str(cache_file) in caplog.text


def test_file_without_checksum_is_loaded(encoder, cache_file):
    cache_file.write_bytes(save(load(cache_file.read_bytes())))
    assert count_encoded(encoder, RECORD) == 0


def test_read_only_cache_serves_hits_and_computes_misses(encoder, cache_file, monkeypatch, caplog):
    def raise_os_error(*_):  # File permissions do not bind the root user.
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("knot.features.cache.write_bytes", raise_os_error)
    assert count_encoded(encoder, RECORD) == 0 and not caplog.text
    assert [count_encoded(encoder, RECORD.replace(response="Fog")) for _ in range(2)] == [1, 1]
    assert caplog.text.count("Read-only file system") == 1


def test_cache_key_depends_on_claim_and_reader(encoder, cache_file):
    assert count_encoded(encoder, RECORD.replace(response="**Voss** [2]")) == 0
    assert count_encoded(encoder, RECORD.replace(response="wool")) == 1
    reader = load_reader()
    for expected in (0, 1):
        other = CrossEncoder(EncoderConfig(), reader, cache_dir=encoder._cache_dir)
        assert count_encoded(other, RECORD) == expected
        reader.score.bias.data += 1
