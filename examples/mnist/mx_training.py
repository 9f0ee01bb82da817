"""Train the depth-2 model with MX weights, activations and gradients, and compare with bf16."""

import functools

import comparison
import depth2
import jax
import training

import jaxmx
from jaxmx.formats import FORMATS


def main() -> None:
    parser = training.make_parser(__doc__, epochs=12)
    parser.add_argument("--format", default="mxfp8_e4m3", choices=FORMATS)
    options = parser.parse_args()
    train, test = training.load_data(options)
    format = options.format
    models = {
        "bf16": jaxmx.autocast(depth2.model),
        # The optimizer keeps f32 master weights. Every dot quantizes its operands as it runs.
        format: jaxmx.autocast(depth2.model, weights=format, activations=format, gradients=format),
    }
    accuracies = {}
    for name, model in models.items():
        print(f"Training in {name}")
        params = depth2.init(jax.random.key(options.seed))
        params = training.train(model, params, train, options.epochs, options.seed)
        accuracies[name] = comparison.accuracy(functools.partial(jaxmx.jit(model), params), test)
    for name, accuracy in accuracies.items():
        print(f"{name:12}{accuracy:.2f}%")


if __name__ == "__main__":
    main()
