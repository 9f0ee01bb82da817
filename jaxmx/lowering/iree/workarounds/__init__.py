"""What IREE gets wrong, rewritten as plain StableHLO that it gets right, or refused by name.

`registry.py` lists every workaround. Importing a file here registers its lowering rules, and the
first rule whose condition holds is the one used. `passes/` and `flags.py` have the other kinds.
"""

# isort: off
from jaxmx.lowering.iree.workarounds import refusals as refusals
from jaxmx.lowering.iree.workarounds import placement as placement
from jaxmx.lowering.iree.workarounds import dot_algorithms as dot_algorithms
from jaxmx.lowering.iree.workarounds import complex_numbers as complex_numbers
from jaxmx.lowering.iree.workarounds import narrow_floats as narrow_floats
from jaxmx.lowering.iree.workarounds import integers as integers
from jaxmx.lowering.iree.workarounds import float64 as float64
from jaxmx.lowering.iree.workarounds import elementary as elementary
from jaxmx.lowering.iree.workarounds import trigonometry as trigonometry
from jaxmx.lowering.iree.workarounds import gamma as gamma
from jaxmx.lowering.iree.workarounds import reductions as reductions
from jaxmx.lowering.iree.workarounds import indexing as indexing
from jaxmx.lowering.iree.workarounds import ordering as ordering
from jaxmx.lowering.iree.workarounds import strides as strides
from jaxmx.lowering.iree.workarounds import windows as windows
from jaxmx.lowering.iree.workarounds.rules import lower_for_iree as lower_for_iree
