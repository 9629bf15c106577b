"""Checks, before anything relies on it, that the `pycute` on the path is the one that came with this package."""

import os
import sys

import pycute

CLASH = (
    "NVIDIA's nvidia-cutlass wheel also installs a package named pycute, and each overwrites the other's files."
    " Install pycute-emit last: run the pip command that installed it again, with --force-reinstall --no-deps"
)

if not hasattr(pycute, "TiledMMA"):
    _message = f"the pycute at {pycute.__file__} is not that of pycute-emit. {CLASH}."
    # The command line, `emit doctor` above all, wants no traceback.
    _command = "emit" in (sys.orig_argv if sys.argv[0] == "-m" else [os.path.basename(sys.argv[0])])
    raise SystemExit(f"emit: error: {_message}") if _command else ImportError(_message)
