"""Every use of JAX's private API, and every branch on JAX's version. ruff bans both elsewhere.

`import jaxmx` touches none of that API, so a change in JAX breaks only the feature that needs it.
"""
