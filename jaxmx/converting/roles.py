"""What each tensor of a checkpoint is for, with no model to trace: by its name and its shape."""

import re
from collections.abc import Collection

from jaxmx.checkpoints.entries import Entry
from jaxmx.converting.computed import is_computed_table
from jaxmx.formats import Format


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({pattern})(?![a-z])")


# Words that mark a matrix which is not multiplied by, or which routes tokens to experts.
_NOT_A_WEIGHT = _words(
    r"[a-z]*norm[a-z]*|bias(es)?|scales?|zeros|ln|(short)?conv|router|gate_inp|a_log|ssm_[ad]"
    r"|token_types?|pos|positions?|positional|pos(ition)?emb[a-z]*|w?pe|rope|rotary|alibi"
    r"|cos|sin|sincos|sinusoid(s|al)?|freqs?|[a-z]*masks?|tri[lu]"
)
_TABLE = _words(r"[a-z]*(?<!un)embed[a-z]*|embd|embs?|tokemb|wte|(?<![^.])shared(?=\.|$)")
_OUTPUT = re.compile(
    r"(^|[./])(lm_?head|head|output|out|logits|unembed[a-z]*|embed_out|proj_out|decoder"
    r"|output_(layer|projection)|logits_dense|to_logits)([./](weight|kernel|w))?([./]value)?$"
)
_LANGUAGE_HEAD = re.compile(r"(^|[./])(lm_?head|unembed[a-z]*|embed_out)[./](weight|kernel)$")
_LAYER_INDEX = re.compile(r"(^|[./_])\d+[./]")
_PARAMETER = re.compile(r"weights?|kernel|w|embeddings?")


def _last_words(name: str) -> list[str]:
    """The names of the layer and of its parameter. Flax NNX adds a `value` after them."""
    return re.split(r"[./]", re.sub(r"[./]value$", "", name.lower()))[-2:]


def holds_floats(entry: Entry) -> bool:
    return not entry.format and entry.dtype.name in ("float16", "bfloat16", "float32", "float64")


def looks_like_weight(entry: Entry, format: Format, axis: int) -> bool:
    """Whether a tensor is a matrix or a stack of them, of a block or more, with a weight's name."""
    return _is_named_matrix(entry) and entry.shape[axis] >= format.block


def _is_named_matrix(entry: Entry) -> bool:
    return (
        len(entry.shape) in (2, 3)
        and min(entry.shape[-2:]) > 1
        and not _NOT_A_WEIGHT.search(".".join(_last_words(entry.name)))
    )


def is_flax_kernel(name: str) -> bool:
    return _last_words(name)[-1] == "kernel"


def is_embedding(name: str) -> bool:
    words = _last_words(name)
    is_layer = is_flax_kernel(name) or _OUTPUT.search(name.lower())
    return not is_layer and bool(_TABLE.search(".".join(words)))


def vocabulary_matrices(entries: Collection[Entry]) -> set[str]:
    """The names of the embedding tables, and of the output matrices that have a table's shape."""
    matrices = [entry for entry in entries if _is_named_matrix(entry)]
    tables = {entry.name: entry.shape for entry in matrices if is_embedding(entry.name)}
    if not tables:  # it may be in another shard
        return {entry.name for entry in matrices if _LANGUAGE_HEAD.search(entry.name.lower())}
    found = set(tables)
    others: dict[tuple[int, ...], list[str]] = {}
    for entry in matrices:
        if entry.name not in tables:
            others.setdefault(tuple(sorted(entry.shape)), []).append(entry.name)
    for shape in {tuple(sorted(shape)) for shape in tables.values()}:
        alike = others.get(shape, [])
        # Hidden layers can have that shape too. They are several, and have numbers.
        outer = [name for name in alike if not re.search(r"\d", name)]
        named = [n for n in alike if _OUTPUT.search(n.lower()) and not _LAYER_INDEX.search(n)]
        found.update(named or outer or (alike if len(alike) == 1 else []))
    return found


def is_computed(entry: Entry) -> bool:
    """Whether a matrix that is not named as a parameter holds a computed table."""
    is_one_matrix = entry.shape[:-2] in ((), (1,))
    if not is_one_matrix or _PARAMETER.fullmatch(_last_words(entry.name)[-1]):
        return False
    return is_computed_table(entry.read().reshape(entry.shape[-2:]))
