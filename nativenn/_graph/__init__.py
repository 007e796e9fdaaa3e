"""The graph of values that lies between the models and the traits.

A function is traced into nodes, its gradient is more nodes, the passes rewrite them, memory is
planned, and each node is bound to a backend's hooks for replay. `nativenn.ops` has the operations.
"""
