import hashlib
import json
import sys
from pathlib import Path

import pytest

import jaxmx

IREE_RUN_MODULE = Path(sys.executable).parent / "iree-run-module"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def edit_manifest(folder, edit):
    manifest = json.loads((folder / "manifest.json").read_text())
    edit(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def replace_file(folder, name, data):
    """Change a file and its checksum alike, as if another release had written it."""
    (folder / name).write_bytes(data)
    record = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    edit_manifest(folder, lambda manifest: manifest["files"].update({name: record}))


def refuses(match, call, *args, **kwargs):
    with pytest.raises(jaxmx.JaxmxError, match=match) as caught:
        call(*args, **kwargs)
    assert "\n" not in str(caught.value)
    return caught.value
