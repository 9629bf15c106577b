import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_the_gpu_tests_pass_on_a_fake_driver():
    files = [HERE / name for name in ("test_device.py", "test_plans.py", "test_kernel.py", "stand_in_cases.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "fake_driver", "-m", "gpu", *files]
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
