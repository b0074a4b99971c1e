"""Recognises the ops of a graph file in the plain arithmetic that a model's code comes down to.

An op that is recognised has its own error scale, mistakes and kernel. Arithmetic that fits no pattern stays as general
ops. No pattern absorbs a tap, and the check holds each result against the model.
"""

from layerdiff.graph.patterns import activations, arithmetic, mixers, norms, positions, rope, routers, waves

__all__ = ["activations", "arithmetic", "mixers", "norms", "positions", "rope", "routers", "waves"]
