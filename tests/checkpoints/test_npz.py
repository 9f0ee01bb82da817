import io
import zipfile

import ml_dtypes
import numpy as np
import pytest

import jaxmx
from jaxmx.checkpoints import npz
from tests.checkpoints.helpers import assert_same_bits, refused


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mes données.npz"


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_any_order_and_endianness_gives_the_same_values(path, save):
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    plain = {"a/é": x, "wide": np.array([2**53 + 1]), "double": np.array(0.1), "bool": x > 3}
    plain |= {"empty": x[:0], "long": np.arange(1 << 20) % 3}
    odd = {"fortran": np.asfortranarray(x), "big": x.astype(">f4"), "both": x.astype(">f4", "F")}
    save(path, **plain, **odd)
    assert_same_bits(jaxmx.load_checkpoint(path), plain | dict.fromkeys(odd, x))
    assert jaxmx.read_metadata(path) == {}


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([{}]), "is pickled"),
        (np.array(["text"]), "dtype '<U4'"),
        (np.ones(1, ml_dtypes.bfloat16), "bfloat16"),
        (np.zeros(1, "f4,f4"), "dtype"),
    ],
)
def test_what_is_not_numbers_is_refused_by_name(path, array, message):
    np.savez(path, w=array)
    with refused(f"tensor 'w' .*{message}"):
        jaxmx.load_checkpoint(path)


def array_header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "method", "message"),
    [
        ("model/data.pkl", b"", zipfile.ZIP_STORED, "holds a pickle"),
        ("notes.txt", b"", zipfile.ZIP_STORED, "not a .npy"),
        ("w.npy", b"junk", zipfile.ZIP_STORED, "damaged"),
        ("w.npy", array_header((1 << 40,)), zipfile.ZIP_STORED, "header claims"),
        ("w.npy", array_header((-1, -1)) + bytes(4), zipfile.ZIP_STORED, "impossible shape"),
        ("w.npy", array_header((1,) * 33) + bytes(4), zipfile.ZIP_STORED, "33 axes"),
        ("w.npy", array_header((0,)), zipfile.ZIP_BZIP2, "compressed in a way"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_members(path, name, content, method, message):
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr(name, content)
    with refused(message):
        jaxmx.load_checkpoint(path)


def test_an_archive_that_claims_to_expand_hugely_is_refused_unread(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w.npy", array_header((npz.FREE_EXPANSION,)))
        archive.getinfo("w.npy").file_size += 4 * npz.FREE_EXPANSION
    with refused("would expand to 4,294,967,424 bytes"):
        jaxmx.load_checkpoint(path)


def test_a_changed_byte_of_data_is_noticed(path):
    np.savez(path, w=np.full(10_000, 7, np.uint8))
    path.write_bytes(path.read_bytes().replace(b"\7\7PK", b"\7\6PK"))
    with refused("'w' is truncated or damaged.*CRC"):
        jaxmx.load_checkpoint(path)
