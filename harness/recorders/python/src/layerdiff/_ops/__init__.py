"""The op suite from a Python test. docs/pytest.md is its manual."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from layerdiff._ops.function import Declined, Function, name_of
from layerdiff._ops.memory import FRAMEWORKS
from layerdiff._ops.operands import INPUTS, OpKernel
from layerdiff._ops.session import Message, Session
from layerdiff._verify import Path

__all__ = ["Declined", "check_formula", "check_op"]

#: The options that a saved case does not hold, and that the line which reproduces it therefore repeats.
REPEATED = ("repeats", "bit_exact")


def check_op(
    trial: str,
    function: Callable[..., Any],
    *,
    framework: str = "torch",
    device: str | None = None,
    replay: Path | None = None,
    **options: Any,
) -> str:
    """Runs the op suite's cases of one op on `function`, and returns the report if all that it takes are right.

        layerdiff.check_op("rms_norm", lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps))

    `trial` is an op, or an op with a format, as in "matmul::affine4". The function gets the arguments that its parameters
    name, as arrays of `framework`, which is "torch" or "mlx". It returns its result or fills `out`, and may raise
    `Declined`. `replay` runs one saved case. The other options are those of `layerdiff ops`, as in `seed=3`,
    `activations=["f16", "bf16"]` or `no_save=True`.

    A fault, or a run that proves nothing, raises AssertionError with the report. A function that does not fit the op
    raises TypeError. If there is no verdict at all, it raises RuntimeError.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line.
    if trial.partition("::")[0] not in INPUTS:
        ops = ", ".join(sorted(INPUTS))
        raise ValueError(f"{trial!r} is no op that check_op can call; use one of {ops}, or else check_formula")
    session = _OpSession(trial, _function(function, framework, device))
    line = _line("check_op", [repr(trial), name_of(function)], framework, device, options)
    # A planted mistake is only in the saved output, and not in the function.
    line = "layerdiff ops --replay <case>" if options.get("inject") else line
    passed, report = session.report([*_flags({**options, "case": replay}), "--", trial], {"reproduce": line})
    if session.offered and (unknown := session.function.needs - session.offered):
        known = ", ".join(sorted(session.offered))
        raise TypeError(f"{name_of(function)} takes {_quoted(unknown)}, which {trial} does not have; it has {known}")
    if not passed:
        raise AssertionError(report)
    return report


def check_formula(
    formula: Callable[..., Any],
    function: Callable[..., Any],
    shapes: Mapping[str, str],
    *,
    framework: str = "torch",
    device: str | None = None,
    replay: Path | None = None,
    **options: Any,
) -> str:
    """As `check_op`, for an op that the plain torch function `formula` defines.

        layerdiff.check_formula(lambda x, w: (x * w).softmax(-1), mine, {"x": "tokens, width", "w": "width"})

    `shapes` has the axes of each tensor that both functions take. An axis is a number, a name or a product of those. A
    tensor whose first axis is `tokens` is an input, and any other a weight. The suite chooses the named sizes.

    If no graph can be read from the formula, it raises `layerdiff.graph.errors.CaptureError`.
    """
    __tracebackhide__ = True
    if unfit := options.keys() & {"inject", "model", "shape"}:
        raise ValueError(f"{_quoted(unfit)} is for the suite's own ops; to fix a size, write its number in `shapes`")
    from layerdiff._ops.formula import FormulaSession  # It imports torch.

    session = FormulaSession(formula, _function(function, framework, device), shapes)
    line = _line("check_formula", [name_of(formula), name_of(function), repr(dict(shapes))], framework, device, options)
    about = {"name": name_of(formula).strip("<>"), "sizes": session.size_names}
    passed, report = session.report(_flags({**options, "case": replay}), {"reproduce": line, "formula": about})
    if not passed:
        raise AssertionError(report)
    return report


class _OpSession(Session):
    def __init__(self, trial: str, function: Function) -> None:
        super().__init__(function)
        #: The arguments that any case has had.
        self.offered: set[str] = set()
        self._op, _, self._format = trial.partition("::")
        if missing := {*INPUTS[self._op]} - function.takes:
            raise TypeError(f"{function.name} must take {_quoted(missing)}, as parameters are given by their names")

    def prepare(self, request: Message) -> Message | None:
        if request.body["do"] == "load":
            self._accepted.load(request.tensors)
            self.kernels[request.body["kernel"]] = self._accepted
            return None
        if request.body["op"] != self._op:
            raise Declined(f"the op {request.body['op']}")
        kernel = OpKernel(self.function, request.body, request.settings)
        self.offered |= kernel.offers()
        kernel.check_format(is_named=bool(self._format))
        if self.function.needs - kernel.offers():
            raise Declined
        if not_taken := kernel.not_taken():
            raise Declined(*(f"no parameter `{name}`" for name in sorted(not_taken)))
        self._accepted: OpKernel = kernel
        return Message()


def _function(function: Callable[..., Any], framework: str, device: str | None) -> Function:
    if framework not in FRAMEWORKS:
        raise ValueError(f'there is no framework {framework!r}; use "torch", which is also for Triton, or "mlx"')
    return Function(function, FRAMEWORKS[framework](device))


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def _flags(options: Mapping[str, Any]) -> list[str]:
    """`True` gives a bare flag, a list repeats its flag, and a mapping becomes `key=value,…`."""
    flags = []
    for name, given in options.items():
        flag = "--" + name.replace("_", "-")
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, Mapping):
                value = ",".join(f"{key}={each}" for key, each in value.items())
            if value is True:
                flags.append(flag)
            elif value is not None and value is not False:
                flags.append(f"{flag}={os.fspath(value) if isinstance(value, os.PathLike) else value}")
    return flags


def _line(check: str, arguments: list[str], framework: str, device: str | None, options: Mapping[str, Any]) -> str:
    """The call that runs a saved case again. The program puts its path in place of `<case>`."""
    settings = {"framework": None if framework == "torch" else framework, "device": device and str(device)}
    settings |= {name: options.get(name) for name in REPEATED}
    given = [f"{name}={value!r}" for name, value in settings.items() if value is not None]
    return f"layerdiff.{check}({', '.join([*arguments, *given])}, replay=<case>)"
