"""Checks, before anything relies on it, that the `pycute` on the path is the one that came with this package."""

import sys

import pycute

CLASH = (
    "NVIDIA's nvidia-cutlass wheel also installs a package named pycute, and each overwrites the other's files."
    " Install pycute-emit last: run the pip command that installed it again, with --force-reinstall --no-deps"
)

if not hasattr(pycute, "TiledMMA"):
    _message = f"the pycute at {pycute.__file__} is not that of pycute-emit. {CLASH}."
    _command = sys.argv[:1] == ["-m"] and "emit" in sys.orig_argv  # `python -m emit doctor`, say, wants no traceback
    raise SystemExit(f"emit: error: {_message}") if _command else ImportError(_message)
