"""PyPI's and npm's indexes as they stood at a cutoff.

An index is read twice, as its dates may come after its releases. Each reading is a generator that
yields after a bounded amount of work.
"""
