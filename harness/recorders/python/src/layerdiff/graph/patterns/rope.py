"""RoPE, in any of the ways in which models spell it.

A sum `x · cos ∓ partner · sin` becomes a `turn`, which only describes its columns. Models turn halves or parts of a
head one by one and join them later, so the `rope` node is made when an op or a tap first takes such columns.
"""

import numpy as np

from layerdiff.graph.errors import Unreadable
from layerdiff.graph.nodes import NODE, Builder, Node, pattern
from layerdiff.graph.patterns.frequencies import settings_for
from layerdiff.graph.patterns.waves import Columns
from layerdiff.graph.weights import Indices

#: A column's value is `amplitude · (own · cos θ − partner · sin θ)`, where θ = frequency · (position + offset).
#: `result` is its label in the `rope` node, once that exists.
TURNED = np.dtype(
    [("own", "i8"), ("partner", "i8"), ("frequency", "f8"), ("amplitude", "f8"), ("offset", "i8"), ("result", "i8")]
)


def _term(graph: Builder, node: Node, sign: float) -> tuple[Indices, Columns] | None:
    """The labels of `x` and the columns of the wave, if `node` is their product. Any signs go to the wave."""
    if not node.is_inner("mul"):
        return None
    x, wave = node.inputs[::-1] if node.inputs[0].op == "wave" else node.inputs
    if wave.op != "wave":
        return None
    labels, columns = graph.labels_of(x), wave["columns"].copy()
    columns["amplitude"] *= sign
    for source in graph.sources(labels):
        if source.is_inner("neg"):
            is_negated = labels // NODE == source.id
            labels[is_negated] = graph.labels_of(source.inputs[0])[labels[is_negated] % NODE]
            columns["amplitude"][is_negated] *= -1
    return labels, columns


@pattern("add", "sub")
def turn(graph: Builder, node: Node) -> Node | None:
    first, second = _term(graph, node.inputs[0], 1), _term(graph, node.inputs[1], 1 if node.op == "add" else -1)
    if first is None or second is None:
        return None
    (own, cos), (partner, sin) = (first, second) if first[1]["function"][0] == "cos" else (second, first)
    is_turn = (cos["function"] == "cos") & (sin["function"] == "sin") & (cos["amplitude"] == abs(sin["amplitude"]))
    if not (is_turn & (cos["frequency"] == sin["frequency"]) & (cos["offset"] == sin["offset"])).all():
        return None
    columns = np.zeros(node.width, TURNED)
    columns["own"], columns["partner"] = own, partner
    columns["frequency"] = -np.sign(sin["amplitude"]) * sin["frequency"]
    columns["amplitude"], columns["offset"] = cos["amplitude"], cos["offset"]
    return graph.add("turn", node.inputs, node.width, columns=columns)


def with_rope_nodes(graph: Builder, labels: Indices) -> Indices:
    """`labels`, with those of a `rope` node in place of any turned columns."""
    turns = [source for source in graph.sources(labels) if source.op == "turn"]
    if not turns:
        return labels
    columns, ids = np.zeros(len(labels), TURNED), labels // NODE
    columns["own"] = columns["partner"] = columns["result"] = labels
    for source in turns:
        columns[ids == source.id] = source["columns"][labels[ids == source.id] % NODE]
    if (new := np.flatnonzero((columns["result"] == 0) & (labels != 0))).size:
        whole = graph.node_of(columns["own"])
        # A tensor that the model has is turned as a whole. Of any other, the turned columns are taken, each once.
        is_whole = not whole.is_inner("select", "concat", "turn") and len(np.unique(columns["own"])) == len(labels)
        chosen = np.arange(len(labels)) if is_whole else new[np.sort(np.unique(labels[new], return_index=True)[1])]
        results = graph.labels_of(_rope(graph, columns[chosen]))
        for source in turns:
            is_own = ids[chosen] == source.id
            source["columns"]["result"][labels[chosen][is_own] % NODE] = results[is_own]
            columns[ids == source.id] = source["columns"][labels[ids == source.id] % NODE]
        return results if is_whole else columns["result"].copy()
    return columns["result"].copy()


def _rope(graph: Builder, columns: Columns) -> Node:
    """The node that turns these columns. A head is the shortest run of them that all others repeat."""
    width, order = len(columns), np.argsort(columns["own"])
    partners = order[np.searchsorted(columns["own"], columns["partner"], sorter=order).clip(max=width - 1)]
    distances, turns = partners - np.arange(width), columns["frequency"]

    def is_period(size: int) -> bool:
        return width % size == 0 and all((each.reshape(-1, size) == each[:size]).all() for each in (distances, turns))

    head_dim = next(filter(is_period, range(1, width + 1)))
    turned = np.flatnonzero(distances[:head_dim])
    # These are the first columns of the pairs.
    leading = turned[distances[turned] > 0]
    adjacent = len(turned) > 2 and bool((distances[leading] == 1).all())
    if not (
        (columns["own"][partners] == columns["partner"]).all()
        and len(turned) == 2 * len(leading) > 0
        and turned[-1] - turned[0] == len(turned) - 1
        and (adjacent or (distances[leading] == len(leading)).all())
        and (turns[leading] == -turns[partners[leading]]).all()
    ):
        raise Unreadable("a rotation whose pairs are neither halves nor neighbours")
    amplitude, offset = float(columns["amplitude"][turned[0]]), int(columns["offset"][turned[0]])
    settings = settings_for(turns[leading], graph.config) | {"head_dim": head_dim, "rotary_dim": len(turned)}
    x, general = graph.node_of(columns["own"].copy()), {"adjacent": adjacent, "first": int(turned[0]), "offset": offset}
    is_plain = not any(general.values()) and "long_from" not in settings
    if is_plain and (amplitude == 1 or settings["scaling"] == "yarn"):
        return graph.add("rope", [x], width, amplitude=amplitude, **settings)
    return graph.add("general_rope", [x], width, amplitude=amplitude, **settings, **general)
