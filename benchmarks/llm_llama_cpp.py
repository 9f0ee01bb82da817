"""The example's quantized Llama as a GGUF file, decoded by llama.cpp."""

import ctypes

import gguf
import llama_cpp
import numpy as np

import jaxmx
from jaxmx.targets import thread_count

_IGNORE_LOGS = llama_cpp.llama_log_callback(lambda level, text, data: None)


def write_gguf(path, model, params):
    """The same mxfp4 blocks, and the embedding in Q8_0, which is ggml's 8-bit type."""
    vocabulary, width = params["embedding"].shape
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(vocabulary)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_block_count(model.layers)
    writer.add_feed_forward_length(params["blocks"][0]["down"].shape[1])
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_key_length(model.head_size)
    writer.add_value_length(model.head_size)
    writer.add_rope_dimension_count(model.head_size)
    writer.add_rope_freq_base(model.rope_theta)
    writer.add_layer_norm_rms_eps(model.epsilon)

    types = gguf.GGMLQuantizationType
    for name, key in (("token_embd", "embedding"), ("output", "head")):
        if key in params:
            blocks = gguf.quantize(np.asarray(jaxmx.dequantize(params[key])), types.Q8_0)
            writer.add_tensor(f"{name}.weight", blocks, raw_dtype=types.Q8_0)
    writer.add_tensor("output_norm.weight", np.asarray(params["norm"]))
    for layer, block in enumerate(params["blocks"]):
        for name, key in (("attn_norm", "attention_norm"), ("ffn_norm", "mlp_norm")):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.asarray(block[key]))
        for name, rows in _matrices(model, block).items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", rows, raw_dtype=types.MXFP4)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _matrices(model, block):
    def rows(name):
        t = block[name]
        scales, codes = np.asarray(t.scales)[..., None], np.asarray(t.codes)
        return np.concatenate([scales, codes.reshape(len(t), -1, 16)], axis=-1).reshape(len(t), -1)

    def paired(w):
        """llama.cpp rotates neighbours, where the example rotates a head's two halves."""
        return w.reshape(-1, 2, model.head_size // 2, w.shape[1]).swapaxes(1, 2).reshape(w.shape)

    ends = np.cumsum([model.heads, model.kv_heads]) * model.head_size
    (q, k, v), (gate, up) = np.split(rows("qkv"), ends), np.split(rows("gate_up"), 2)
    attention = {"attn_q": paired(q), "attn_k": paired(k), "attn_v": v, "attn_output": rows("out")}
    return attention | {"ffn_gate": gate, "ffn_up": up, "ffn_down": rows("down")}


class Decoder:
    def __init__(self, path, capacity):
        llama_cpp.llama_log_set(_IGNORE_LOGS, ctypes.c_void_p())
        llama_cpp.llama_backend_init()
        options = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(bytes(path), options)
        if not model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = capacity
        options.n_threads = options.n_threads_batch = thread_count()
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def __call__(self, token, position):
        """The logits after `token`. Position 0 starts a new sequence."""
        if position == 0:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        tokens = (llama_cpp.llama_token * 1)(token)
        if status := llama_cpp.llama_decode(
            self._context, llama_cpp.llama_batch_get_one(tokens, 1)
        ):
            raise RuntimeError(f"llama.cpp failed with status {status}")
        logits = llama_cpp.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(logits, (self._vocabulary,))
