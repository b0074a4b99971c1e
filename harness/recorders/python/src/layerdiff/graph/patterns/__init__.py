"""Recognises the ops of a graph file in the plain arithmetic that a model's code comes down to.

An op that is recognised has its own error scale, mistakes and kernel. Arithmetic that fits no pattern stays as general
ops. No pattern absorbs a tap, and the check holds each result against the model.
"""

from layerdiff.graph.nodes import Pattern
from layerdiff.graph.patterns import activations, arithmetic, mixers, norms, positions, rope, routers, waves

#: They are tried module by module, and in each from the top down.
PATTERNS = [
    each
    for module in (activations, arithmetic, mixers, norms, positions, waves, rope, routers)
    for each in vars(module).values()
    if isinstance(each, Pattern)
]
