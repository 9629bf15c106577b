"""The kernel library, written in the public language."""
