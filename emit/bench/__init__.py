"""`python -m emit bench`: the library's kernels against their peers. PyTorch is imported only when one is timed."""

from emit.bench.command import main
from emit.bench.timing import buffer_sets, compare, random_sets

__all__ = ["buffer_sets", "compare", "main", "random_sets"]
