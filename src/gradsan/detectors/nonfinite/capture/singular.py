"""Where each op, or its slope, is not finite, as tests of the tensors that its node saved."""

from collections.abc import Callable, Sequence
from inspect import signature
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsan.detectors.nonfinite.capture.finite import bad_values, dtype_name
from gradsan.detectors.nonfinite.events import Singularity, share
from gradsan.engine.program.graph import Node, saved_fields

_RESULTS = ("result", "result0", "result1")
_WHOLE_GRAPHS = ("CheckpointFunction", "CompiledFunction")  # the fault is in one of the ops inside


class _Rule(NamedTuple):
    ops: str
    test: Callable[..., Any]  # gives a mask; its parameters name what the node saved, and `x` is `self`
    sentence: str
    in_forward: bool = True
    overflow: bool = False


def _slope(ops: str, test: Callable[..., Any], operand: str) -> _Rule:
    return _Rule(ops, test, f"{{op}} of {operand}{{share}} has an infinite slope", in_forward=False)


def _overflow(ops: str, compute: Callable[..., Tensor]) -> _Rule:
    """For an op that does not save its result, which is computed again."""

    def test(*operands: Any) -> Tensor:
        return ~compute(*operands).isfinite()

    test.__signature__ = signature(compute)  # type: ignore[attr-defined]
    return _Rule(ops, test, "{op} overflows {dtype}{share}", overflow=True)


def _has_too_few_samples(x: Tensor, dim: Any, correction: Any) -> Tensor:
    unsigned = 1 << 64  # as the node reports a negative dimension
    sizes = [x.shape[at - unsigned if at > x.dim() else at] for at in dim] if dim and x.dim() else x.shape
    return torch.tensor(prod(sizes) <= (1 if correction is None else correction))


def _is_second_trained(edges: Any) -> bool:
    return len(edges) == 2 and edges[1][0] is not None


def _repeats(values: Tensor) -> Tensor:
    """The values that equal another, as far as their squares can tell."""
    return ((values[..., None] - values[..., None, :]).abs().square() == 0).sum(-1) > 1


def _convolve(
    input: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, transposed: Any, groups: Any
) -> Tensor:
    return torch.convolution(input, weight, None, stride, padding, dilation, transposed, [0] * len(stride), groups)


_LOGS = "log log2 log10"
_RULES = (
    _Rule("sqrt rsqrt", lambda result: result.isnan(), "{op} gives NaN{share}, as it does for a negative number"),
    _slope("sqrt", lambda result: result == 0, "0"),
    _Rule("rsqrt reciprocal", lambda result: result.isinf(), "{op} of 0{share} is Inf"),
    _slope("rsqrt reciprocal", lambda result: result.pow(3).isinf(), "a number close to 0"),
    _Rule(_LOGS, lambda x: x == 0, "{op} of 0{share} is -Inf"),
    _Rule(_LOGS, lambda x: x < 0, "{op} of a negative number{share} is NaN"),
    _slope(_LOGS, lambda x: x.reciprocal().isinf(), "a number close to 0"),
    _Rule("log1p", lambda x: x <= -1, "{op} of -1 or less{share} is not finite"),
    _Rule("xlogy", lambda x, other: (other <= 0) & (x != 0), "{op} takes the log of 0 or less{share}"),
    _slope("xlogy", lambda other: other == 0, "0"),
    _Rule("div", lambda other: other == 0, "a division by 0{share} is not finite"),
    _overflow("div", lambda x, other: x / other),
    _slope("div", lambda x, other: (x / other / other).isinf(), "a divisor close to 0"),
    _Rule("pow", lambda x, exponent: (x == 0) & (exponent < 0), "a negative power of 0{share} is Inf"),
    _Rule("pow", lambda x, exponent: (x < 0) & (exponent % 1 != 0), "{op} of a negative number{share} is NaN"),
    _overflow("pow", lambda x, exponent: x**exponent),
    _slope("pow", lambda x, exponent: (x == 0) & (exponent < 1) & (exponent != 0), "0 to a power below 1"),
    _Rule(
        "pow",
        lambda x, next_functions: (x < 0) & _is_second_trained(next_functions),
        "{op} of a negative number{share} has no slope in its exponent",
        False,
    ),
    _Rule("acos asin atanh erfinv", lambda x: x.abs() > 1, "{op} of a number beyond 1 or -1{share} is NaN"),
    _slope("acos asin", lambda x: x.abs() == 1, "1 or -1"),
    _Rule("atanh erfinv", lambda x: x.abs() == 1, "{op} of 1 or -1{share} is Inf"),
    _Rule("acosh", lambda x: x < 1, "{op} of a number below 1{share} is NaN"),
    _slope("acosh", lambda x: x == 1, "1"),
    _Rule("logit", lambda x, eps: ((x <= 0) | (x >= 1)) & (eps is None), "{op} of 0, 1 or beyond{share} is not finite"),
    _Rule("lgamma digamma", lambda x: (x <= 0) & (x % 1 == 0), "{op} of 0 or a negative integer{share} is not finite"),
    _Rule("hypot", lambda x, other: x * x + other * other == 0, "{op} at the origin{share} has no slope", False),
    _Rule("exp exp2 expm1", lambda result: result.isinf(), "{op} overflows {dtype}{share}", overflow=True),
    _overflow("sinh cosh", lambda x: x.cosh()),
    _Rule("std var std_mean var_mean", _has_too_few_samples, "{op} of a single sample is NaN"),
    _Rule("norm vector_norm", lambda result: result.isinf(), "{op} overflows {dtype}{share}", overflow=True),
    _Rule("weight_norm_interface", lambda result1: result1 == 0, "`weight_norm` divides by a norm of 0{share}"),
    _Rule(
        "softmax log_softmax", lambda result: result.isnan(), "{op} gives NaN{share}, as it does for a row of only -Inf"
    ),
    _Rule("logsumexp logcumsumexp", lambda result: result.isneginf(), "{op} of only -Inf{share} has no slope", False),
    _Rule("logaddexp", lambda x, other: x.isneginf() & other.isneginf(), "{op} of two -Inf{share} has no slope", False),
    _slope("eigh eig", lambda eigenvalues: _repeats(eigenvalues), "a matrix with repeated eigenvalues"),
    _slope("svd", lambda S: _repeats(S) | (S == 0), "a matrix with repeated or zero singular values"),
    _slope("qr", lambda R: R.diagonal(0, -2, -1) == 0, "a matrix without full rank"),
    _Rule("slogdet", lambda LU: LU.diagonal(0, -2, -1) == 0, "the log-determinant of a singular matrix is -Inf"),
    _Rule(
        "ctc_loss",
        lambda result0, zero_infinity: result0.isinf() & (not zero_infinity),
        "{op} is Inf{share}, as it is for a target that is too long for its input",
    ),
    _overflow("mse_loss", lambda x, target: (x - target).square().sum()),
)
# These are too common to be probed while all is finite.
_RULES_OF_COMMON_OPS = (
    _Rule(
        "nll_loss nll_loss2d",
        lambda total_weight, reduction: (total_weight == 0) & (reduction == 1),
        "the mean loss is 0/0, as every target is ignored",
    ),
    _overflow("mul", lambda x, other: x * other),
    _overflow("addmm", lambda mat1, mat2: mat1 @ mat2),
    _overflow("mm bmm", lambda x, mat2: x @ mat2),
    _overflow("convolution", _convolve),
)
# The operands alone do not tell whether these are singular, so like a Function they are judged by their gradients.
BY_GRADIENTS = frozenset(
    {"angle", "sgn", "tan", "addcdiv", "xlog1py", "entr", "ndtri", "polygamma", "renorm", "prod", "cumprod"}
    | {"atan2", "eigh", "eig", "svd", "qr"}  # `eigvalsh` and `svdvals` have the same nodes, and are safe
    | {"cdist", "pdist", "euclidean_dist", "standard_gamma", "det", "matrix_exp", "inv_ex", "pinv", "lstsq"}
    | {"solve_ex", "solve_triangular", "cholesky_ex", "cholesky_solve", "cholesky_inverse"}
)
# The ops that are always probed: those above, and the losses, which spread a target's NaN even where it is masked.
PROBED = frozenset(
    [op for rule in _RULES for op in rule.ops.split()]
    + ["smooth_l1_loss", "huber_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits", "copy_slices"]
)


def singularity(node: Node, op: str, saved: dict[str, Tensor], *, may_overflow: bool) -> Singularity | None:
    """The first singular point that the node's operands are at. Use under `quiet`."""
    for rule in (*_RULES, *_RULES_OF_COMMON_OPS):
        if op not in rule.ops.split() or (rule.overflow and not may_overflow and op not in PROBED):
            continue
        names = ["self" if name == "x" else name for name in signature(rule.test).parameters]
        try:
            mask = rule.test(*(saved[name] if name in saved else _setting(node, name) for name in names))
        except (LookupError, RuntimeError, TypeError):  # this form of the op did not save it, or is complex
            continue
        if isinstance(mask, Tensor) and (count := int(mask.sum())):
            dtype = dtype_name(next(iter(saved.values())).dtype)
            sentence = rule.sentence.format(op=f"`{op}`", share=share(count, mask.numel()), dtype=dtype)
            return Singularity(sentence, rule.in_forward, rule.overflow, by_result=names[0] in _RESULTS)
    return None


def by_gradients(name: str, gradients: Sequence[Tensor | None]) -> Singularity | None:
    """For an op or a custom Function that was given finite gradients, and returned these."""
    for gradient in () if name in _WHOLE_GRAPHS else gradients:
        if gradient is not None and (values := bad_values(gradient)):
            sentence = f"the backward of `{name}` turns a finite gradient into {values.word}{values.share}"
            return Singularity(sentence, in_forward=False, overflow=gradient.dtype is torch.float16 or not values.nan)
    return None


def _setting(node: Node, name: str) -> Any:
    """An argument that is no tensor. Asking for a tensor would unpack it again."""
    if name == "next_functions":
        return node.next_functions
    if name in saved_fields(type(node)) or not hasattr(type(node), f"_saved_{name}"):
        raise LookupError(name)
    return getattr(node, f"_saved_{name}")
