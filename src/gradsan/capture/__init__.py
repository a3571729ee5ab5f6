"""Watching a running PyTorch. The only package that imports torch."""
