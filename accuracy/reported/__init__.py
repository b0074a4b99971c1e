"""Faults from public reports on inference engines and kernel libraries, each re-created in a tiny random model.

A model chose and wrote them without sight of the causes that layerdiff knows. Each keeps the mechanism of its report,
but not always the family or the sizes. Limits and caps are lowered until the values of a tiny model reach them.
"""

from reported import attention, experts, norms, products, recurrences, rope
from reported.planting import Fault

__all__ = ["FAULTS", "Fault"]

FAULTS = tuple(
    value
    for area in (rope, attention, norms, products, experts, recurrences)
    for value in vars(area).values()
    if isinstance(value, Fault)
)
