"""From primitives to StableHLO, and from there to kernels. Importing this registers the rules."""

from jaxmx.lowering import portable as portable
from jaxmx.lowering.xla import rules as rules
