"""MNIST's IDX files: finding, reading and downloading them."""

import gzip
import hashlib
import http.client
import math
import struct
import urllib.request
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

SAMPLE = Path(__file__).resolve().parent / "sample"
MIRROR = "https://storage.googleapis.com/cvdf-datasets/mnist"
# Of the decompressed files, since mirrors compress them differently.
SHA256 = {
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}
MOST_BYTES = 2**28  # a file; MNIST's largest has 47 MB


class DataError(ValueError):
    """The data is missing or damaged. The message is one line, for the user."""


class Split(NamedTuple):
    images: np.ndarray  # f32 [count, 784], from 0 to 1
    labels: np.ndarray  # int32 [count]


def load(folder: Path = SAMPLE) -> tuple[Split, Split]:
    """The training and the test digits in a folder."""
    return _load_split(Path(folder), "train"), _load_split(Path(folder), "t10k")


def download(folder: Path, mirror: str = MIRROR) -> None:
    """Fetch whichever of the four files are missing or damaged."""
    for name, checksum in SHA256.items():
        path = folder / f"{name}.gz"
        if _checksum_of(path) == checksum:
            continue
        url, partial = f"{mirror.rstrip('/')}/{path.name}", path.with_suffix(".partial")
        print(f"Downloading {url}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with urllib.request.urlopen(url, timeout=60) as response:
                partial.write_bytes(response.read(MOST_BYTES))
            if _checksum_of(partial) != checksum:
                raise ValueError("its checksum is wrong; try again, or choose another --mirror")
            partial.replace(path)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise DataError(f"cannot download {url}: {error}") from error
        finally:
            if partial.exists():
                partial.unlink()


def _checksum_of(path: Path) -> str | None:
    try:
        return hashlib.sha256(_read(path)).hexdigest()
    except DataError:
        return None


def _load_split(folder: Path, split: str) -> Split:
    image_file = _find(folder, f"{split}-images-idx3-ubyte")
    label_file = _find(folder, f"{split}-labels-idx1-ubyte")
    images, labels = _read_idx(image_file, (28, 28)), _read_idx(label_file, ())
    if len(images) != len(labels):
        raise DataError(
            f"{image_file} has {len(images):,} images, but {label_file} has {len(labels):,} labels"
        )
    if labels.max() > 9:
        raise DataError(f"{label_file} has the label {labels.max()}, which is no digit")
    return Split(images.reshape(-1, 784) / np.float32(255), labels.astype(np.int32))


def _find(folder: Path, name: str) -> Path:
    # torchvision keeps the files in MNIST/raw, and unzipping puts each in a folder of its name.
    for place in (folder, folder / "MNIST" / "raw", folder / "raw", folder / name):
        for spelling in (name, name.replace("-idx", ".idx")):
            for path in (place / f"{spelling}.gz", place / spelling):
                if path.is_file():
                    return path
    raise DataError(f"{folder} has no {name}, gzipped or not; --download fetches MNIST")


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            # Browsers unpack a download and keep its name, so the name proves nothing.
            is_gzipped = file.peek(2).startswith(b"\x1f\x8b")
            data = (gzip.GzipFile(fileobj=file) if is_gzipped else file).read(MOST_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {error}") from error
    if len(data) > MOST_BYTES:
        raise DataError(f"{path} holds more than {MOST_BYTES:,} bytes, so it is not MNIST")
    return data


def _read_idx(path: Path, item_shape: tuple[int, ...]) -> np.ndarray:
    data, rank = _read(path), 1 + len(item_shape)
    start = 4 + 4 * rank
    if len(data) < start or data[:4] != bytes([0, 0, 8, rank]):
        raise DataError(f"{path} is not an IDX file of {'images' if item_shape else 'labels'}")
    shape = struct.unpack_from(f">{rank}I", data, 4)
    if shape[1:] != item_shape or not shape[0]:
        raise DataError(f"{path} has the shape {shape}, which is not that of MNIST")
    if len(data) - start != math.prod(shape):
        raise DataError(
            f"{path} is damaged: its header claims {math.prod(shape):,} bytes of data, "
            f"but it holds {len(data) - start:,}"
        )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
