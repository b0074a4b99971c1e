"""Turns calls of torch's operators into nodes. Each file registers the readers of one kind."""

from layerdiff.graph.calls import READERS
from layerdiff.graph.operators import elementwise, indexing, moves, products, reductions

__all__ = ["READERS", "elementwise", "indexing", "moves", "products", "reductions"]
