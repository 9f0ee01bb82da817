"""MNIST with one layer, 784 -> 10: train in bf16, quantize, compare and export."""

from typing import Any

import comparison
import jax
import jax.numpy as jnp
import training

import jaxmx


def init() -> Any:
    return [{"w": jnp.zeros((784, 10)), "b": jnp.zeros(10)}]


def model(params: Any, images: jax.Array) -> jax.Array:
    """Ordinary JAX: nothing here knows about formats."""
    (layer,) = params
    return images @ layer["w"] + layer["b"]


def main() -> None:
    options = training.make_parser(__doc__, epochs=15).parse_args()
    train, test = training.load_data(options)

    # Under autocast every matmul, forward and backward, is bf16 x bf16 with an f32 sum.
    cast = jaxmx.autocast(model)
    params = training.train(cast, init(), train, options.epochs, options.seed)

    # quantize_params traces the model to find its weights, and packs them.
    batch = train.images[: training.BATCH]
    weights = {
        "f32": params,
        "bf16": comparison.to_bf16(params),
        "mxfp8": jaxmx.quantize_params(model, params, batch, format="mxfp8_e4m3"),
        "mxfp4": jaxmx.quantize_params(model, params, batch, format="mxfp4"),
    }
    rows = comparison.compare(model, weights, test)
    comparison.plot(rows, "MNIST, depth 1", options.out / "depth1.png")
    print(f"Saved {options.out / 'depth1.png'}")

    # Compiling for a GPU does not need one.
    for format in ("bf16", "mxfp4"):
        path, targets = options.out / f"depth1-{format}", ("cpu", "sm_86", "sm_89")
        jaxmx.export(cast, batch, params=weights[format], path=path, targets=targets)
        print(f"Exported {path} for {', '.join(targets)}")


if __name__ == "__main__":
    main()
