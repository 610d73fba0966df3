"""Rules that the gridworlds share.

A cell is one integer, counted row by row from the top left, and a map is a flat array: such
arrays vectorise far better than rows of 17. Facing is 0 north, 1 east, 2 south, 3 west.
"""
