"""Random shardings on a 2 x 2 mesh. It needs four devices, so it runs as a program of its own."""

import math
import re
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.xla.programs import assert_product, kernels_in, rounded, weights

M, K, N = 4, 512, 256
ENTRIES = [None, "x", "y", ("x", "y"), ("y", "x")]


def random_spec(rng):
    while True:
        entries = [ENTRIES[number] for number in rng.integers(len(ENTRIES), size=2)]
        names = jax.tree.leaves(entries)
        if len(names) == len(set(names)):
            return P(*entries)


def moves_weights(compiled, least):
    """Whether devices exchange an array of at least `least` elements."""
    pattern = r"\[([\d,]+)\]\S*\)? (?:all-gather|all-to-all|collective-permute)"
    shapes = re.findall(pattern, compiled.as_text())
    return any(math.prod(map(int, shape.split(","))) >= least for shape in shapes)


def check(mesh, x_spec, w_spec, y_spec, x, w, values):
    def place(tree, specs):
        return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))

    def compile_product(*operands):
        product = jax.jit(lambda x, w: x @ w, out_shardings=y_spec and NamedSharding(mesh, y_spec))
        return product.lower(*operands).compile()

    operands = place(x, x_spec), place(w, w.partition_spec(w_spec))
    compiled = compile_product(*operands)
    dense = compile_product(operands[0], place(np.float32(values), w_spec))
    case = x_spec, w_spec, y_spec
    assert kernels_in(compiled), case
    assert not moves_weights(compiled, K * N // 16) or moves_weights(dense, K * N // 8), case
    assert not moves_weights(compiled, 1) or moves_weights(dense, 1), case
    assert_product(compiled(*operands), rounded(x), values)


def main(seed, count):
    jax.config.update("jax_num_cpu_devices", 4)
    rng = np.random.default_rng(seed)
    x, (w, values) = rng.standard_normal((M, K), np.float32), weights(rng, K, N)
    devices = np.array(jax.devices())[[2, 0, 3, 1]].reshape(2, 2)
    mesh = jax.sharding.Mesh(devices, ("x", "y"), axis_types=(AxisType.Auto,) * 2)
    for number in range(count):
        y_spec = random_spec(rng) if number % 2 else None
        check(mesh, random_spec(rng), random_spec(rng), y_spec, x, w, values)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
