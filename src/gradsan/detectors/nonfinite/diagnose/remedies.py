"""The usual cure for a NaN or an Inf, by the op that made it."""

_REMEDIES = {
    "sqrt rsqrt": "add an epsilon inside the root, as in `(x + 1e-12).sqrt()`; for a length, use `torch.linalg.norm`",
    "log log2 log10 log1p xlogy": (
        "clamp the operand, as in `x.clamp_min(1e-12).log()`, or stay in logits: `log_softmax`, `logsigmoid`"
    ),
    "div reciprocal": "keep the divisor from 0, as in `x / d.clamp_min(1e-12)`; for length 1, use `F.normalize`",
    "pow": "keep the base above 0, as in `x.clamp_min(1e-12) ** p`",
    "acos asin atanh erfinv": "clamp the operand strictly inside the domain, as in `x.clamp(-1 + 1e-6, 1 - 1e-6)`",
    "acosh": "clamp the operand above 1, as in `x.clamp_min(1 + 1e-6)`",
    "logit": "pass `eps=1e-6`",
    "atan2 hypot": "move the points that are near the origin, as in `torch.where(x * x + y * y < 1e-12, 1e-6, x)`",
    "exp exp2 expm1 sinh cosh": "clamp the operand before the op, or use `softplus`, `sigmoid` or `logsumexp`",
    "softmax log_softmax logsumexp logaddexp": (
        "mask with `torch.finfo(x.dtype).min` in place of `-inf`, or leave one position of each row unmasked"
    ),
    "std var std_mean var_mean": "skip the normalisation for a single sample, or pass `correction=0`",
    "norm vector_norm": "add an epsilon to the operand, or compute the norm in `float32`",
    "eigh eig svd": "part the repeated values with a little noise, or use only `eigvalsh` or `svdvals`, which are safe",
    "slogdet": "keep the matrix at full rank; `logdet` also needs a positive determinant, and `slogdet` does not",
    "qr": "add a small multiple of the identity, so that the matrix has full rank",
    "mean nll_loss nll_loss2d": "sum, and divide by `max(count, 1)`",
    "kl_div": "give it probabilities as the target, or pass `log_target=True` for log-probabilities",
    "ctc_loss": "pass `zero_infinity=True`, or drop the samples whose target is too long for their input",
}
_BY_OP = {op: remedy for names, remedy in _REMEDIES.items() for op in names.split()}

HALF_OVERFLOW = "use `bfloat16`, or run this op in `float32`, under `torch.autocast(device, enabled=False)`"
OVERFLOW = "scale or clamp the operands"
IN_FUNCTION = "look in its `backward` for a division by 0, a root or log of 0, or an `exp` that overflows"
IN_COMPILED_CODE = "run this function once without `torch.compile`, and gradsan can name the op"
NARROW_DOWN = "call `retain_grad()` on the results near this line, and look for the last whose gradient is not finite"
_HALF_EPSILON = "; in `float16` an epsilon of 1e-8 or less rounds to 0, so compute this in `float32`"
NO_RULE = "keep the operand away from where this op has no slope, or compute it in `float64`"
MASK_CONSUMED = "set the masked elements to 0 before this op, or mask with `torch.finfo(x.dtype).min`"
HALF_OPTIMIZER = "keep the weights in `float32` and use `torch.autocast`, or raise the optimizer's `eps` to 1e-4"


def remedy_for(op: str, *, is_half: bool = False) -> str:
    remedy = _BY_OP.get(op, "")
    return remedy + _HALF_EPSILON * (is_half and "1e-12" in remedy)
