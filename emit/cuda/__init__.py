"""The IR as CUDA C++: one self-contained file, with no headers."""

from emit.cuda.printer import print_program

__all__ = ["print_program"]
