"""A whole engine in NumPy, with a recurrent layer and an attention layer, and a fault to plant.

python toy_engine.py [FAULT]
"""

import sys
from typing import Any

import layerdiff
import numpy as np

VOCABULARY, HIDDEN = 50, 16


class Toy(layerdiff.Engine):
    name, vocabulary, precision = "toy", VOCABULARY, "f32"

    def __init__(self, fault: str) -> None:
        self.fault, self.done = fault, set[str]()
        self.actions = {"load": self.load, "pack": self.pack, "warm-up": self.warm_up, "tune": self.tune}
        if fault != "unloaded":
            self.load()
        self.reset()

    def load(self) -> None:
        rng = np.random.default_rng(0)
        self.table, self.head = rng.normal(size=(2, VOCABULARY, HIDDEN))
        self.q, self.k, self.v, self.down = rng.normal(size=(4, HIDDEN, HIDDEN)) / HIDDEN**0.5
        self.done.add("load")

    def pack(self) -> None:
        self.done.add("pack")

    def tune(self) -> None:
        if self.fault == "two-steps" and "pack" in self.done:
            self.head *= np.nan

    def warm_up(self) -> None:
        self.step(layerdiff.Step([1, 2, 3], 0, "prefill", 0))
        if self.fault != "dirty-cache":
            self.reset()

    def reset(self) -> None:
        self.seen, self.state = np.zeros((0, HIDDEN)), np.zeros(HIDDEN)

    def snapshot(self) -> None:
        self.saved = len(self.seen), self.state

    def rollback(self, position: int) -> int:
        self.seen = self.seen[: self.saved[0]]
        if self.fault != "rollback":
            self.state = self.saved[1]
        return len(self.seen)

    def draft(self, tokens: list[int], count: int) -> list[int]:
        if self.fault == "draft":
            self.state = -self.state
        return tokens[-count:]

    def step(self, step: layerdiff.Step) -> Any:
        if "load" not in self.done:
            raise layerdiff.NotReady
        print("a library's chatter")

        def tap(name: str, values: Any) -> Any:
            """Computing in f64 and rounding gives the same bits at every width."""
            rounded = np.asarray(values, np.float32)
            step.tap(name, rounded)
            return rounded

        states = []
        for row in tap("model.embed_tokens", self.table[step.ids]):
            self.state = 0.6 * self.state + row
            states.append(self.state)
        x = tap("model.layers.0", states)

        start, width = len(self.seen), len(x)
        self.seen = np.concatenate([self.seen, x])
        is_wide_and_late = width > 1 and start > 0
        last_keys = np.arange(width)[:, None] + (0 if self.fault == "mask" and is_wide_and_late else start)
        scale = 1 if self.fault == "verify-path" and step.path == "verify" else HIDDEN**-0.5
        scores = np.exp(scale * (x @ self.q) @ (self.seen @ self.k).T) * (np.arange(start + width) <= last_keys)
        attended = scores / scores.sum(-1, keepdims=True) @ self.seen @ self.v
        attended *= np.nan if self.fault == "nan" and is_wide_and_late else 1
        projected = (tap("model.layers.1.self_attn.o_proj:in", attended) @ self.down).astype(np.float32)
        if self.fault == "ulp" and width > 1:
            projected = np.nextafter(projected, np.float32(np.inf))
        x = tap("model.layers.1", x + tap("model.layers.1.self_attn.o_proj", projected))
        return (x @ self.head.T).astype(np.float32)


if __name__ == "__main__":
    print("loading, with no newline", end="", flush=True)
    layerdiff.serve(Toy("".join(sys.argv[1:])))
