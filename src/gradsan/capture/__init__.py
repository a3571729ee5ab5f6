"""Watching a running PyTorch. The only package that imports torch."""

# Under `gradsan run`, importing torch imports the watcher, which must not find one of these modules half loaded.
import torch  # noqa: F401
