"""Products of a float32 matrix with one vector or a few, which take as long as reading the matrix does.

Each of its elements is used by one thread, so it goes straight to registers, and many small blocks keep memory busy.
"""
