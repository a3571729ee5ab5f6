"""Small training loops, whose time goes into Python and tiny ops. Each builder returns one step."""
