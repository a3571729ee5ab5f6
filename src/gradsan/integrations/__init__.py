"""Thin adapters for pytest and IPython."""
