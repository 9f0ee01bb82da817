"""ResNet-18 for inference, with random weights. Images are `[batch, height, width, 3]`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WIDTHS = (64, 128, 256, 512)
CLASSES = 1000


def init(key):
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    def layer(size, inputs, outputs):
        def noise(spread):
            return spread * normal(outputs)

        kernel = normal(size, size, inputs, outputs) * (2 / (size * size * inputs)) ** 0.5
        norm = {"scale": 0.8 + noise(0.1), "bias": noise(0.1)}
        return {"kernel": kernel, **norm, "mean": noise(0.1), "variance": np.exp(noise(0.2))}

    def block(inputs, outputs):
        layers = {"first": layer(3, inputs, outputs), "second": layer(3, outputs, outputs)}
        return layers if inputs == outputs else layers | {"shortcut": layer(1, inputs, outputs)}

    blocks, inputs = [], WIDTHS[0]
    for width in WIDTHS:
        blocks += [block(inputs, width), block(width, width)]
        inputs = width
    weight = normal(inputs, CLASSES) * inputs**-0.5
    head = {"weight": weight, "bias": jnp.zeros(CLASSES)}
    return jax.device_put({"stem": layer(7, 3, WIDTHS[0]), "blocks": blocks, "head": head})


def convolve_and_normalize(layer, x, stride):
    padding = [(len(layer["kernel"]) // 2,) * 2] * 2
    x = lax.conv_general_dilated(
        x, layer["kernel"], (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    x = (x - layer["mean"]) * lax.rsqrt(layer["variance"] + 1e-5)
    return x * layer["scale"] + layer["bias"]


def residual_block(block, x):
    stride = 2 if "shortcut" in block else 1
    y = jax.nn.relu(convolve_and_normalize(block["first"], x, stride))
    y = convolve_and_normalize(block["second"], y, 1)
    if "shortcut" in block:
        x = convolve_and_normalize(block["shortcut"], x, stride)
    return jax.nn.relu(x + y)


def apply(params, images):
    x = jax.nn.relu(convolve_and_normalize(params["stem"], images, 2))
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for block in params["blocks"]:
        x = residual_block(block, x)
    return x.mean(axis=(1, 2)) @ params["head"]["weight"] + params["head"]["bias"]
