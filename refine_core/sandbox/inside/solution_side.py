"""Loads /solution.py, and then does what the tests ask of it."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from refine_core.sandbox.inside import remote
else:
    import remote

if __name__ == "__main__":
    peer = remote.Peer(guarded=False)
    solution = __import__("solution")
    modules = {name: x.__name__ for name, x in vars(solution).items() if type(x) is type(sys)}
    peer.offer((solution, tuple(vars(solution)), tuple(modules.items())))
    peer.answer([])
