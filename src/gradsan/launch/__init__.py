"""Starting a command, reaching its children and gathering their findings.

The launcher's side is `target`, `launcher`, `process` and `outcome`. The watched side is `boot` and `child`.
They meet in `journal`.
"""
