import runpy
from pathlib import Path

import numpy as np
import pytest

import emit

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("[0-9]*.py"))


# Each checks its own results, on the GPU if there is one.
@pytest.mark.filterwarnings("ignore:running in the simulator")
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path):
    runpy.run_path(str(path), run_name="__main__")


def test_the_hopper_example_compiles_to_fast_code():
    a = np.zeros((256, 64), emit.bfloat16)
    kernel = runpy.run_path(str(EXAMPLES[7]))["hopper_gemm"].compile(a, a, a.copy(), block=384, arch="sm_90a")
    assert "(C75" not in kernel.log
    assert " 0 bytes spill stores" in kernel.log
