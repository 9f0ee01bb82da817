"""The five primitives. Their lowering rules are in jaxmx.lowering."""
