import json

import numpy as np
import pytest

import jaxmx
from tests.checkpoints.helpers import (
    bit_stream,
    random_parts,
    reference,
    refused,
    values_of,
    write_safetensors,
)

INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
CODES, SCALES = random_parts("mxfp4", (2, 32))
WEIGHT_MAP = {"w_blocks": FIRST, "w_scales": SECOND, "b": SECOND}


@pytest.fixture
def folder(tmp_path):
    """One weight's arrays lie in different shards, and the first has a stale copy of `b`."""
    folder = tmp_path / "mon modèle"
    folder.mkdir()
    first = {"w_blocks": bit_stream(CODES, "mxfp4")[:, None], "b": np.float32([0])}
    write_safetensors(folder / FIRST, first, {"format": "pt"})
    write_safetensors(folder / SECOND, {"w_scales": SCALES, "b": np.float32([5])})
    write_index(folder, WEIGHT_MAP)
    return folder


def write_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))


def assert_loads(path):
    loaded = jaxmx.load_checkpoint(path)
    assert (list(loaded), loaded["b"].tolist()) == (["b", "w"], [5])
    np.testing.assert_array_equal(values_of(loaded["w"]), reference("mxfp4", CODES, SCALES))
    assert jaxmx.read_metadata(path) == {"format": "pt"}


def test_a_folder_or_its_index(folder, monkeypatch):
    assert_loads(folder)
    assert_loads(str(folder / INDEX))
    monkeypatch.chdir(folder)
    assert_loads(".")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_again_by_an_editor(folder, encoding):
    (folder / INDEX).write_text((folder / INDEX).read_text(), encoding, newline="\r\n")
    assert_loads(folder)


def test_a_hugging_face_cache_snapshot(folder, tmp_path):
    snapshot, blobs = tmp_path / "repo/snapshots/abc123", tmp_path / "repo/blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for number, file in enumerate(list(folder.iterdir())):
        file.rename(blobs / f"hash{number}")
        (snapshot / file.name).symlink_to(f"../../blobs/hash{number}")
    assert_loads(snapshot)
    (tmp_path / "link").symlink_to(snapshot)
    assert_loads(tmp_path / "link")


def test_a_shard_path_that_leaves_the_folder(folder, tmp_path):
    outside = (folder / SECOND).rename(tmp_path / SECOND)
    (folder / "link").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    escapes = [f"../{SECOND}", f"..\\{SECOND}", str(outside), "C:x", "a\0", "link", f"up/{SECOND}"]
    for shard in escapes:
        write_index(folder, WEIGHT_MAP | {"w_scales": shard, "b": shard})
        with refused("leaves its folder"):
            jaxmx.load_checkpoint(folder)


def test_missing_and_damaged_shards(folder):
    write_index(folder, WEIGHT_MAP | {"extra": FIRST})
    with refused(f"'extra' in '{FIRST}', which lacks it"):
        jaxmx.load_checkpoint(folder)
    (folder / SECOND).write_bytes((folder / SECOND).read_bytes()[:-1])
    with refused(f"shard '{SECOND}': it is truncated"):
        jaxmx.load_checkpoint(folder)
    (folder / SECOND).unlink()
    with refused(SECOND, FileNotFoundError):
        jaxmx.load_checkpoint(folder)


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"weight_map": []}', '{"weight_map": {"a": 1}}', "[" * 9999], ids=len
)
def test_a_bad_index(folder, text):
    (folder / INDEX).write_text(text)
    with refused("not an index"):
        jaxmx.load_checkpoint(folder)


def test_folders_with_no_index(folder):
    (folder / INDEX).unlink()
    with refused("holds 2 .safetensors files"):
        jaxmx.load_checkpoint(folder)
    (folder / FIRST).unlink()
    with refused("holds the shard .* but no index"):
        jaxmx.load_checkpoint(folder)
    (folder / SECOND).rename(folder / "model.safetensors")
    (folder / "._model.safetensors").write_bytes(b"macOS leaves these")
    assert set(jaxmx.load_checkpoint(folder)) == {"b", "w_scales"}
    (folder / "model.safetensors").unlink()
    with refused("folder with no"):
        jaxmx.load_checkpoint(folder)
