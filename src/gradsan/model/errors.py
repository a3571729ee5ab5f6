"""The exceptions that gradsan raises."""

from collections.abc import Sequence

from gradsan.model.findings import Finding

PYTORCH_SENTENCE = "one of the variables needed for gradient computation has been modified by an inplace operation"
OWN_FAILURE = "gradsan failed"  # how a blind spot begins that is no limit of gradsan's, but a bug


class GradsanError(Exception):
    """Misuse, or a setting in which gradsan cannot work. The message is one line that names the cause."""


class FaultError(RuntimeError):
    """gradsan stops the program at a fault. `findings` says which."""

    __module__ = "gradsan"

    def __init__(self, message: str, findings: Sequence[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)


class InplaceError(FaultError):
    """A tensor was overwritten before backward used it. The text starts with PyTorch's own sentence."""

    __module__ = "gradsan"


class NonFiniteError(FaultError):
    """A NaN or an infinity is about to ruin the weights, or has done so."""

    __module__ = "gradsan"
