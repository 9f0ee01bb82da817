"""The Llama as a GGUF file, run by llama.cpp."""

import ctypes
import functools
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from jaxmx.targets import thread_count

_IGNORE_LOGS = llama_cpp.llama_log_callback(lambda level, text, data: None)
_MATRICES = {
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "out": "attn_output",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
}


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def model_file(model, weights, format):
    """MXFP4 has the very same blocks. The embedding is in Q8_0, which is ggml's 8-bit type."""
    path = Path(tempfile.mkdtemp(dir=_folder().name), "model.gguf")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(model.vocabulary)
    writer.add_context_length(8192)
    writer.add_embedding_length(model.width)
    writer.add_block_count(model.layers)
    writer.add_feed_forward_length(model.hidden)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_rope_dimension_count(model.head_size)
    writer.add_rope_freq_base(model.rope_theta)
    writer.add_layer_norm_rms_eps(model.epsilon)

    dense, kind = weights.dense, gguf.GGMLQuantizationType[format]
    embedding = gguf.quantize(np.asarray(dense["embedding"]), gguf.GGMLQuantizationType.Q8_0)
    writer.add_tensor("token_embd.weight", embedding, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.add_tensor("output_norm.weight", np.asarray(dense["norm"]))
    for layer, block in enumerate(dense["blocks"]):
        for key, name in (("attention_norm", "attn_norm"), ("mlp_norm", "ffn_norm")):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.asarray(block[key]))
        for key, name in _MATRICES.items():
            if format == "MXFP4":
                rows = _mxfp4_rows(weights.packed["blocks"][layer][key])
            else:
                rows = gguf.quantize(np.asarray(block[key]), kind)
            rows = _paired(rows, model.head_size) if key in ("q", "k") else rows
            writer.add_tensor(f"blk.{layer}.{name}.weight", rows, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _mxfp4_rows(t):
    scales, codes = np.asarray(t.scales)[..., None], np.asarray(t.codes)
    return np.concatenate([scales, codes.reshape(len(t), -1, 16)], axis=-1).reshape(len(t), -1)


def _paired(rows, head_size):
    """llama.cpp rotates neighbours, where the model rotates a head's two halves."""
    return rows.reshape(-1, 2, head_size // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


@functools.cache
def _load(path):
    llama_cpp.llama_log_set(_IGNORE_LOGS, ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    options = llama_cpp.llama_model_default_params()
    if not (model := llama_cpp.llama_model_load_from_file(bytes(path), options)):
        raise RuntimeError(f"llama.cpp cannot load {path}")
    return model


class Sequence:
    """A cache in f16 that holds the tokens `past`."""

    def __init__(self, path, capacity, flash_attention, past=()):
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = capacity
        options.n_threads = options.n_threads_batch = thread_count()
        options.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(_load(path), options)
        if not self._context:
            raise RuntimeError(f"llama.cpp cannot make a context for {path}")
        weakref.finalize(self, llama_cpp.llama_free, self._context)
        vocabulary = llama_cpp.llama_model_get_vocab(_load(path))
        self._vocabulary, self._length = llama_cpp.llama_vocab_n_tokens(vocabulary), 0
        if len(past):
            self.follow_with(past)
            self._length = len(past)

    def follow_with(self, tokens):
        """The logits after `past` and `tokens`, which take the place of the last call's."""
        memory = llama_cpp.llama_get_memory(self._context)
        llama_cpp.llama_memory_seq_rm(memory, 0, self._length, -1)
        batch = llama_cpp.llama_batch_get_one(np.ctypeslib.as_ctypes(tokens), len(tokens))
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama.cpp failed with status {status}")
        logits = llama_cpp.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(logits, (self._vocabulary,))


@functools.cache
def failure_in_a_child(path):
    """Some of llama.cpp's kernels crash on some CPUs, so another process tries them first."""
    command = [sys.executable, "-m", __name__, path]
    root = Path(__file__).parents[2]
    child = subprocess.run(command, cwd=root, capture_output=True, text=True, errors="replace")
    if child.returncode:
        return " ".join(
            [f"it ended with status {child.returncode}.", *child.stderr.splitlines()[-1:]]
        )
    return None


if __name__ == "__main__":
    for flash in (False, True):
        prompt = np.arange(64, dtype=np.int32)
        Sequence(Path(sys.argv[1]), 256, flash, prompt).follow_with(prompt[:1])
