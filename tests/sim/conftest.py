import linecache

import pytest

import emit


@pytest.fixture
def fault_of():
    """Simulates a kernel that must fail with a fault of `kind`, at a line of source that contains `at`."""

    def run(kind, at, kernel, *args, grid=1, block=64, **options):
        with pytest.raises(emit.KernelFault) as caught:
            kernel.launch(*args, grid=grid, block=block, backend="sim", **options)
        fault = caught.value
        assert fault.kind == kind, str(fault)
        assert at in linecache.getline(*fault.line), str(fault)
        assert str(fault).startswith(f"{kind}: ") and f"{fault.line[0]}:{fault.line[1]}" in str(fault)
        assert fault.threads and len(fault.block) == 3
        return fault

    return run
