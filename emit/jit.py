"""`@emit.kernel`: a Python function that is traced, and then launched or simulated."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, overload

from emit import array
from emit.launch import dispatch, plan_for
from emit.plan import Builder, Launch
from emit.specialise import is_number, map_arguments, number_type
from emit.target import Target
from emit.view import Scalar, View


class Kernel:
    """A kernel. Arrays, and positional ints and floats, are passed at run time; all else is compiled in."""

    __wrapped__: Any = None
    __name__: str

    def __init__(self, function: Callable[..., Any], min_blocks: int = 1) -> None:
        if not callable(function):
            raise TypeError(f"emit.kernel decorates a function, but got {function!r}")
        if type(min_blocks) is not int or min_blocks < 1:
            raise ValueError(f"min_blocks must be a positive integer, but got {min_blocks!r}")
        self.__name__, self.min_blocks = "kernel", min_blocks
        functools.update_wrapper(self, function, updated=())

    def launch(
        self,
        /,
        *args: Any,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        cluster: int | Sequence[int] = 1,
        stream: Any = None,
        backend: str = "auto",
        arch: str | Target | None = None,
        **constants: Any,
    ) -> None:
        """Run `grid` blocks of `block` threads, on the GPU or in the simulator."""
        arrays, scalars, options = self._split(args, constants, grid, block, cluster)
        dispatch(_one_launch, arrays, scalars, options, stream, backend, arch)

    def compile(
        self,
        /,
        *args: Any,
        grid: int | Sequence[int] = 0,
        block: int | Sequence[int],
        cluster: int | Sequence[int] = 1,
        stream: Any = None,
        backend: str = "auto",
        arch: str | Target | None = None,
        **constants: Any,
    ) -> Launch:
        """What `launch` would run with the same arguments. The grid is one cluster unless given."""
        empty = not all(grid) if isinstance(grid, Sequence) else not grid
        arrays, _, options = self._split(args, constants, cluster if empty else grid, block, cluster)
        return plan_for(_one_launch, arrays, options, arch, backend).kernels[0]

    def __call__(self, *args: Any, **constants: Any) -> NoReturn:
        name = self.__name__
        raise TypeError(f"{name} is a kernel: run it with {name}.launch(..., grid=..., block=...)")

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"

    def _split(
        self, args: tuple[Any, ...], constants: dict[str, Any], *sizes: Any
    ) -> tuple[list[Any], list[Any], dict[str, Any]]:
        arrays: list[Any] = []
        scalars: list[Any] = []
        names: list[str] = []

        def take(name: str, value: Any, positional: bool) -> Any:
            if is_number(value):
                if not positional:
                    return value
                scalars.append(value)
                return Scalar(len(scalars) - 1, number_type(value))
            found = array.split_layout(value)
            if found is None:
                return value
            arrays.append(found[0])
            names.append(name)
            return _Slot(len(arrays) - 1, *found[1:])

        call = (self.min_blocks, *sizes, *map_arguments(self.__wrapped__, args, constants, take))
        return arrays, scalars, {"kernel": self, "call": call, "array_names": names}


@dataclass(frozen=True)
class _Slot:
    """Marks where an array stood among the arguments."""

    slot: int
    layout: Any
    offset: int


def _one_launch(builder: Builder, *views: View, kernel: Kernel, call: Any, array_names: list[str]) -> None:
    min_blocks, grid, block, cluster, args, constants = call

    def put(name: str, value: Any, positional: bool) -> Any:
        if not isinstance(value, _Slot):
            return value
        view = views[value.slot]
        return view if value.layout is None else view.with_layout(value.layout, value.offset)

    args, constants = map_arguments(kernel.__wrapped__, args, constants, put)
    builder.add(kernel, args, constants, grid, block, cluster, min_blocks)
    for pair in itertools.combinations(views, 2):
        builder.allow_alias(*pair)


@overload
def kernel(function: Callable[..., Any], /) -> Kernel: ...
@overload
def kernel(*, min_blocks: int = 1) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, *, min_blocks: int = 1) -> Any:
    """Make a function a kernel. `min_blocks` blocks must fit on an SM at once, which caps each thread's registers."""
    return functools.partial(Kernel, min_blocks=min_blocks) if function is None else Kernel(function, min_blocks)
