"""manifest.json: what an export holds."""

import dataclasses
import json
import re
import types
import typing
from typing import Any

from jaxmx.checkpoints.entries import check_header_size, check_tensor_count, quoted
from jaxmx.errors import JaxmxError, JaxmxValueError
from jaxmx.exports import structure
from jaxmx.exports.tensors import Tensor, buffers_of, spell
from jaxmx.targets import CPU_LEVELS, TARGETS, Target

FORMAT = "jaxmx-export"
FORMAT_VERSION = 1

MANIFEST = "manifest.json"
PARAMETERS = "params.irpa"
READABLE = "model.mlir"
PROGRAM = "program.mlirbc"
# An export never has another file, so no name in a manifest can lead out of its folder.
FILES = (MANIFEST, PARAMETERS, READABLE, PROGRAM, *(f"{name}.vmfb" for name in TARGETS))


@dataclasses.dataclass(frozen=True)
class Entry:
    inputs: tuple[Tensor, ...]
    texts: dict[str, str]  # the arguments that were strings, and so are part of the program
    outputs: tuple[Tensor, ...]
    result: Any  # the containers around the outputs
    work: int  # roughly how many elements a call touches
    # Descriptions of the other static leaves and fields. The first release wrote none.
    statics: dict[str, str] | None

    def __post_init__(self) -> None:
        structure.builder(self.result, len(self.outputs))

    @property
    def signature(self) -> str:
        sides = (", ".join(map(spell, buffers_of(side))) for side in (self.inputs, self.outputs))
        return "({}) -> ({})".format(*sides)


@dataclasses.dataclass(frozen=True)
class Needs:
    """What a target's module needs of a CPU."""

    level: str
    features: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class File:
    bytes: int
    sha256: str


@dataclasses.dataclass(frozen=True)
class Manifest:
    versions: dict[str, str]
    targets: dict[str, Needs]
    entries: dict[str, Entry]
    files: dict[str, File]
    parameters: tuple[Tensor, ...]

    def __post_init__(self) -> None:
        check_tensor_count(len(self.parameters))
        if not self.targets or not self.entries:
            raise JaxmxValueError("it has no target, or no entry")
        for name in self.entries:
            check_entry_name(name)
        for name, needs in self.targets.items():
            levels = CPU_LEVELS if name == "cpu" else [""]
            if name not in TARGETS or needs.level not in levels:
                raise JaxmxValueError(f"{quoted(f'{name} {needs.level}'.strip())} is no target")
            if not all(re.fullmatch(r"[\w.-]{1,64}", each, re.ASCII) for each in needs.features):
                raise JaxmxValueError(f"the features of {name} are damaged")
        expected = [PARAMETERS, READABLE, PROGRAM, *(f"{name}.vmfb" for name in self.targets)]
        for name in self.files:
            if re.search(r"[/\\:]|\.\.", name):
                raise JaxmxValueError(f"the path {quoted(name)} leaves the export's folder")
        if sorted(self.files) != sorted(expected):
            raise JaxmxValueError(f"its files must be {', '.join(expected)}")

    def target(self, name: str) -> Target:
        return Target(name, self.targets[name].level, frozenset(self.targets[name].features))

    def to_plain(self) -> dict[str, Any]:
        return {"format": FORMAT, "format_version": FORMAT_VERSION, **dataclasses.asdict(self)}

    def to_bytes(self) -> bytes:
        data = (json.dumps(self.to_plain(), indent=1) + "\n").encode()
        check_header_size(len(data))
        return data

    @classmethod
    def from_bytes(cls, data: bytes) -> "Manifest":
        try:
            plain = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise JaxmxValueError(f"{MANIFEST} is truncated or damaged: {error}") from error
        if not isinstance(plain, dict) or plain.get("format") != FORMAT:
            raise JaxmxValueError(f"its {MANIFEST} is not that of a jaxmx export")
        if (version := plain.get("format_version")) != FORMAT_VERSION:
            raise JaxmxValueError(
                f"it has format version {quoted(version)}, but this jaxmx reads version "
                f"{FORMAT_VERSION}; upgrade jaxmx"
            )
        try:
            if isinstance(parameters := plain.get("parameters"), list):
                check_tensor_count(len(parameters))  # before decoding, which takes far longer
            return _decode(cls, plain, "")
        except JaxmxError as error:
            raise JaxmxValueError(f"{MANIFEST} is damaged: {error}") from error


def check_entry_name(name: Any) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w{0,199}", name, re.ASCII):
        raise JaxmxValueError(
            f"an entry's name is a letter and then up to 199 letters, digits and _, "
            f"not {quoted(name)}"
        )


def _decode(kind: Any, value: Any, where: str) -> Any:
    """Check parsed JSON against an annotation, and build its dataclasses."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any or type(value) is kind:
        return value
    if origin is types.UnionType:
        return None if value is None else _decode(arguments[0], value, where)
    if origin is tuple and isinstance(value, list):
        return tuple(_decode(arguments[0], item, f"{where}/{i}") for i, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _decode(arguments[1], item, f"{where}/{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        if kind is Tensor:
            value = {"dtype": "float32"} | value  # older manifests lack it
        fields = dataclasses.fields(kind)
        return kind(*(_decode(f.type, value.get(f.name), f"{where}/{f.name}") for f in fields))
    raise JaxmxValueError(f"{quoted(where)} is missing, or is of the wrong type")
