"""The digits 0 to 9, on 5 by 3 pixels."""

import numpy as np

_ROWS = """
### .#. ### ### #.# ### ### ### ### ###
#.# ##. ..# ..# #.# #.. #.. ..# #.# #.#
#.# .#. ### .## ### ### ### .#. ### ###
#.# .#. #.. ..# ..# ..# #.# .#. #.# ..#
### ### ### ### ..# ##. ### .#. ### ..#
"""
_CELLS = np.array([[list(cell) for cell in row.split()] for row in _ROWS.strip().splitlines()])
GLYPHS = (_CELLS == "#").transpose(1, 0, 2).astype(np.float32)
