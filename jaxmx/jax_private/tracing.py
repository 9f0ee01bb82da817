"""What JAX is tracing under, in this thread."""

from jax._src import config, core

is_outside_transformations = core.trace_state_clean
# The settings that tracing depends on, such as jax_enable_x64.
trace_context = config.trace_context
