"""The code and the headline for an error of backward, from what PyTorch's text says."""

from gradsan.model.words import counted
from gradsan.source.backward_errors import Failure, Kind

_CODES = {
    Kind.GRADIENT_SHAPE: "invalid-gradient",
    Kind.GRADIENT_TYPE: "invalid-gradient",
    Kind.GRADIENT_COUNT: "invalid-gradient",
    Kind.GRADIENT_FOR_NON_TENSOR: "invalid-gradient",
    Kind.OPERAND_DTYPES: "operand-dtypes",
    Kind.NO_DERIVATIVE: "no-derivative",
    Kind.NO_SECOND_DERIVATIVE: "no-derivative",
    Kind.RECOMPUTATION: "recomputation-differs",
    Kind.READY_TWICE: "ready-twice",
}


def code_of(failure: Failure | None) -> str:
    return _CODES.get(failure.kind, "backward-error") if failure else "backward-error"


def headline(failure: Failure | None, op: str) -> str:
    """`op` is the failing op or Function as users write it, or empty."""
    name = f"`{op}`" if op else "an op"
    if failure is None:
        return f"the backward of {name} raises"
    expected, got = failure.expected, failure.got
    argument = "an argument" if failure.index is None else f"argument {failure.index + 1}"
    match failure.kind:
        case Kind.GRADIENT_SHAPE:
            return f"the backward of {name} returns shape {got} for an input of shape {expected}"
        case Kind.GRADIENT_TYPE if got:
            return f"the backward of {name} returns {got} in place of {expected or 'a tensor or None'}"
        case Kind.GRADIENT_TYPE:
            return f"the backward of {name} returns a gradient that does not fit its input"
        case Kind.GRADIENT_COUNT:
            return (
                f"the backward of {name} returns {counted(int(got), 'value')}, where its forward calls for {expected}"
            )
        case Kind.GRADIENT_FOR_NON_TENSOR:
            return f"the backward of {name} returns a gradient for {argument}, which is no tensor"
        case Kind.OPERAND_DTYPES:
            return f"{name} was given {got} and {expected} operands, which its backward cannot mix"
        case Kind.NO_DERIVATIVE:
            return f"{name} has no derivative"
        case Kind.NO_SECOND_DERIVATIVE:
            return f"{name} has no second derivative"
        case Kind.RECOMPUTATION:
            return "a checkpointed function does something else when it runs again in backward"
        case Kind.READY_TWICE:
            parameter = f"`{failure.subject}`" if failure.subject else "a parameter"
            return f"DistributedDataParallel gets the gradient of {parameter} twice"
    return f"the backward of {name} raises"
