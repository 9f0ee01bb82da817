"""Arguments of `jaxmx.jit` that are no pytrees but may hold arrays, such as a method's `self`.

The function is traced with a *stand-in* for each, which notes the attributes that are read and
gives tracers for their arrays. Each read leaves a *check*. A later call repeats only those reads:
the arrays that it finds are further arguments, and any other change means another trace.
"""
