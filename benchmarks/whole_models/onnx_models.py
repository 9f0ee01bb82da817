"""The encoder and the ResNet as graphs of ONNX Runtime's own fused operators."""

import itertools
import logging

import jax
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.quantization import matmul_nbits_quantizer

from jaxmx.targets import thread_count

FUSED = "com.microsoft"
INT8_COMPUTE = 4  # MatMulNBits' `accuracy_level`
BLOCKS = (32, 128)  # mxfp4's, and the quantizer's default

# Importing the quantizer makes every library talkative.
logging.getLogger().setLevel(logging.WARNING)


class Graph:
    """Its values are names. An array among a node's inputs becomes a constant."""

    def __init__(self):
        self._nodes, self._constants, self._feeds = [], [], {}
        self._names = (f"v{number}" for number in itertools.count())

    def input(self, array):
        self._feeds[name := next(self._names)] = np.asarray(array)
        return name

    def __call__(self, operator, *inputs, outputs=1, **attributes):
        inputs = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        names = list(itertools.islice(self._names, outputs))
        self._nodes.append(helper.make_node(operator, inputs, names, names[0], **attributes))
        return names[0] if outputs == 1 else names

    def _constant(self, array):
        self._constants.append(numpy_helper.from_array(np.asarray(array), next(self._names)))
        return self._constants[-1].name

    def compile(self, output, block=None):
        """A call that gives `output`. With a `block` size, the matrices are in 4 bits."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self._feeds.items()
        ]
        outputs = [helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)]
        graph = helper.make_graph(self._nodes, "model", inputs, outputs, self._constants)
        versions = [helper.make_opsetid("", 23), helper.make_opsetid(FUSED, 1)]
        model = helper.make_model(graph, opset_imports=versions, ir_version=11)
        if block:
            quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(
                model, block_size=block, is_symmetric=True, accuracy_level=INT8_COMPUTE
            )
            quantizer.process()
            model = quantizer.model.model
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count()
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        feeds = self._feeds
        return lambda: session.run(None, feeds)[0]


def encoder_calls(case, bits):
    """One matmul gives the queries, keys and values."""
    model, params, graph = case.model, jax.device_get(case.weights.dense), Graph()
    tokens, mask = map(graph.input, case.inputs)

    def add_and_norm(x, y, norm, *bias):
        inputs = y, x, norm["gain"], norm["bias"], *bias
        return graph("SkipLayerNormalization", *inputs, epsilon=model.epsilon, domain=FUSED)

    positions = params["positions"][None, : case.inputs[0].shape[1]]
    x = add_and_norm(positions, graph("Gather", params["words"], tokens), params["norm"])
    for block in params["blocks"]:
        w, b = (np.concatenate([block[name][part] for name in "qkv"], axis=-1) for part in "wb")
        qkv = graph(
            "Split", graph("Add", graph("MatMul", x, w), b), axis=2, num_outputs=3, outputs=3
        )
        attended = graph("MultiHeadAttention", *qkv, "", mask, num_heads=model.heads, domain=FUSED)
        y = graph("MatMul", attended, block["out"]["w"])
        x = add_and_norm(x, y, block["attention_norm"], block["out"]["b"])
        y = graph("BiasGelu", graph("MatMul", x, block["up"]["w"]), block["up"]["b"], domain=FUSED)
        y = graph("MatMul", y, block["down"]["w"])
        x = add_and_norm(x, y, block["mlp_norm"], block["down"]["b"])
    if bits == 32:
        return {"": graph.compile(x)}
    return {f"blocks of {block}": graph.compile(x, block) for block in BLOCKS}


def resnet_calls(case):
    """ONNX Runtime folds each norm, sum and ReLU into its convolution, and picks the layout."""
    params, graph = jax.device_get(case.weights.dense), Graph()

    def convolve(layer, x, stride):
        kernel, pads = layer["kernel"].transpose(3, 2, 0, 1), [len(layer["kernel"]) // 2] * 4
        x = graph("Conv", x, kernel, strides=[stride] * 2, pads=pads)
        statistics = (layer[name] for name in ("scale", "bias", "mean", "variance"))
        return graph("BatchNormalization", x, *statistics, epsilon=1e-5)

    x = graph.input(np.transpose(case.inputs[0], (0, 3, 1, 2)))
    x = graph("Relu", convolve(params["stem"], x, 2))
    x = graph("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in params["blocks"]:
        stride = 2 if "shortcut" in block else 1
        y = convolve(block["second"], graph("Relu", convolve(block["first"], x, stride)), 1)
        x = convolve(block["shortcut"], x, stride) if "shortcut" in block else x
        x = graph("Relu", graph("Add", y, x))
    x = graph("Flatten", graph("GlobalAveragePool", x))
    return {"": graph.compile(graph("Gemm", x, params["head"]["weight"], params["head"]["bias"]))}
