"""Time a 64x64 picture in each format, beside tensor-layouts' SVG if that is installed.

pip install --target /tmp/peer tensor-layouts==0.3.2 matplotlib
PYTHONPATH=/tmp/peer python examples/benchmarks/pictures.py
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from pycute import Layout, draw

SHAPE, STRIDE = (64, 64), (64, 1)


def seconds(work: Callable[[], object], runs: int) -> float:
    """The median processor time, which other load on the machine disturbs less than it does the clock."""
    times = []
    for _ in range(runs):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return statistics.median(times)


def save(path: Path) -> None:
    draw(Layout(SHAPE, STRIDE)).save(path)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        ours = {kind: seconds(partial(save, Path(folder, f"ours.{kind}")), 9) for kind in ("svg", "tex", "txt")}
        for kind, taken in ours.items():
            print(f"pycute .{kind}          {taken:7.3f} s")
        if find_spec("tensor_layouts"):
            layout = import_module("tensor_layouts").Layout(SHAPE, STRIDE)
            theirs = seconds(
                partial(import_module("tensor_layouts.viz").draw_layout, layout, f"{folder}/theirs.svg"), 1
            )
            print(f"tensor-layouts .svg  {theirs:7.3f} s, {theirs / ours['svg']:.0f} times as long")


if __name__ == "__main__":
    main()
