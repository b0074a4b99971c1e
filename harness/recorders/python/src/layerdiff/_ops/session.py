"""Starts the program, and does what it asks until it has a report.

Each message is a line of JSON, and then the bytes of the tensors that the line lists. The other side is
`harness/layerdiff/src/python`. The pipes are the program's own, so the function may print what it likes.
"""

import contextlib
import json
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO, Any, Protocol

import numpy as np

from layerdiff._ops.function import Declined, Function, Misbehaved
from layerdiff._ops.memory import TYPES, Buffer, Tensor, View
from layerdiff._ops.operands import Step
from layerdiff._verify import FAULT, INCONCLUSIVE, environment, find_program


@dataclass
class Message:
    body: Any = "done"
    settings: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def write(self, pipe: IO[bytes]) -> None:
        listed = [(key, dtype, values.shape, values.nbytes) for key, (dtype, values) in self.tensors.items()]
        pipe.write(json.dumps({"body": self.body, "settings": self.settings, "tensors": listed}).encode() + b"\n")
        pipe.writelines(tensor.values.tobytes() for tensor in self.tensors.values())
        pipe.flush()

    @classmethod
    def read(cls, pipe: IO[bytes]) -> "Message":
        header = json.loads(pipe.readline())
        tensors = {
            key: Tensor(dtype, np.frombuffer(pipe.read(length), TYPES[dtype][1]).reshape(shape))
            for key, dtype, shape, length in header["tensors"]
        }
        return cls(header["body"], header["settings"], tensors)


class Kernel(Protocol):
    def run(self, step: Step) -> None: ...


class Session(ABC):
    """One run of the suite. A subclass says how the function becomes a kernel."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.kernels: dict[int, Kernel] = {}
        #: Why cases were declined, in the order in which each reason first came.
        self.reasons: dict[str, None] = {}
        self._buffers: dict[int, Buffer] = {}

    @abstractmethod
    def prepare(self, request: Message) -> Message | None:
        """Deals with a request that is about a kernel, and gives the answer if the program waits for one."""

    def report(self, arguments: list[str], greeting: Mapping[str, Any]) -> tuple[bool, str]:
        """Whether the run passed, and what the program printed."""
        __tracebackhide__ = True
        command, pipe = [find_program(), "python", "--piped", *arguments], subprocess.PIPE
        framework = self.function.framework
        about = {"name": self.function.name, "device": framework.device, "is_gpu": framework.is_gpu}
        with tempfile.TemporaryFile() as errors:
            child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, env=environment())
            assert child.stdin is not None and child.stdout is not None
            try:
                # A program that ends early says why on stderr.
                with contextlib.suppress(BrokenPipeError):
                    Message({**about, **greeting}).write(child.stdin)
                    self._serve(child.stdout, child.stdin)
                text, code = child.stdout.read().decode(errors="replace").rstrip(), child.wait()
            finally:
                child.kill()
                child.wait()
                child.stdout.close()
                with contextlib.suppress(BrokenPipeError):
                    child.stdin.close()
            if code not in (0, FAULT, INCONCLUSIVE):
                errors.seek(0)
                problem = errors.read().decode(errors="replace").partition("\n\nUsage")[0].strip()
                raise RuntimeError(problem.removeprefix("error: ") or f"{command[0]} ended with {code}")
        if self.reasons:
            text += "\n  declined for: " + "; ".join(self.reasons)
        if code == FAULT and self.function.traceback:
            text += f"\n\nThe last exception of {self.function.name}:\n{self.function.traceback}"
        return code == 0, text

    def _serve(self, requests: IO[bytes], answers: IO[bytes]) -> None:
        __tracebackhide__ = True
        while True:
            try:
                request = Message.read(requests)
            except ValueError:
                return
            if request.body["do"] == "finish":
                return
            try:
                answer = self._answer(request)
            except Declined as declined:
                self.reasons |= dict.fromkeys(map(str, declined.args))
                answer = Message("declined")
            except Misbehaved as fault:
                answer = Message({fault.args[0]: fault.args[1]})
            if answer is not None:
                answer.write(answers)

    def _answer(self, request: Message) -> Message | None:
        __tracebackhide__ = True
        body = request.body
        match body["do"]:
            case "upload":
                self._buffers[body["buffer"]] = self.function.framework.buffer(request.tensors["values"])
                return None
            case "download":
                if (values := self._buffers[body["buffer"]].contents()) is None:
                    raise Misbehaved("wrote_far_outside", "memory before a buffer, or far past its last row, changed")
                return Message(tensors={"values": values})
            case "run":
                inputs, caches = [*map(self._view, body["inputs"])], [self._buffers[each] for each in body["state"]]
                step = Step(body["tokens"], body["start"], inputs, caches, self._view(body["output"]))
                self.kernels[body["kernel"]].run(step)
                return Message()
        return self.prepare(request)

    def _view(self, numbers: list[int]) -> View:
        buffer, offset, rows, columns, stride = numbers
        return View(self._buffers[buffer], offset, (rows, columns), (stride, 1))
