import os
import sys

# `-m` puts the user's folder first, where a `queue.py` or `token.py` would be run in place of the standard one.
if not sys.flags.safe_path and sys.path[0] == os.getcwd():
    del sys.path[0]

from gradsan.cli import main

main(prog_name="gradsan")
