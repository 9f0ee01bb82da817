"""Finding what one kernel can do at once, in a jaxpr whose matmuls are already jaxmx's.

`attention.py`, `convolutions.py`, `layers.py`, `rotary.py`, `rows.py` and `updates.py` each have a
pattern, and the problem that it stands for.
"""

from jaxmx.models.fusion.rewriting import fuse as fuse
