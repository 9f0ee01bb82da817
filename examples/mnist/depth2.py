"""MNIST with two layers, 784 -> 512 -> 10: train in bf16, quantize, compare and export."""

import functools
import itertools
from typing import Any

import comparison
import jax
import jax.numpy as jnp
import training

import jaxmx


def init(key: jax.Array) -> Any:
    shapes = itertools.pairwise((784, 512, 10))
    return [
        {"w": jax.nn.initializers.he_normal()(key, shape), "b": jnp.zeros(shape[1])}
        for key, shape in zip(jax.random.split(key), shapes, strict=True)
    ]


def model(params: Any, images: jax.Array, activation: Any = jax.nn.relu) -> jax.Array:
    """Ordinary JAX: nothing here knows about formats."""
    first, second = params
    hidden = activation(images @ first["w"] + first["b"])
    return hidden @ second["w"] + second["b"]


def main() -> None:
    parser = training.make_parser(__doc__, epochs=12)
    parser.add_argument("--no-relu", action="store_true", help="leave the ReLU out")
    options = parser.parse_args()
    train, test = training.load_data(options)
    name = "depth2-linear" if options.no_relu else "depth2"
    activation = (lambda x: x) if options.no_relu else jax.nn.relu
    network = functools.partial(model, activation=activation)

    # The first layer's result is f32. The second layer rounds it to bf16 on the way in.
    cast = jaxmx.autocast(network)
    params = init(jax.random.key(options.seed))
    params = training.train(cast, params, train, options.epochs, options.seed)

    # quantize_params traces the model to find its weights, and packs them.
    batch = train.images[: training.BATCH]
    weights = {
        "f32": params,
        "bf16": comparison.to_bf16(params),
        "mxfp8": jaxmx.quantize_params(network, params, batch, format="mxfp8_e4m3"),
        "mxfp4": jaxmx.quantize_params(network, params, batch, format="mxfp4"),
    }
    rows = comparison.compare(network, weights, test, activation)
    comparison.plot(rows, "MNIST, depth 2", options.out / f"{name}.png")
    print(f"Saved {options.out / name}.png")

    # Compiling for a GPU does not need one.
    for format in ("bf16", "mxfp4"):
        path, targets = options.out / f"{name}-{format}", ("cpu", "sm_86", "sm_89")
        jaxmx.export(cast, batch, params=weights[format], path=path, targets=targets)
        print(f"Exported {path} for {', '.join(targets)}")


if __name__ == "__main__":
    main()
