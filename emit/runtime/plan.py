"""A plan: the launches that serve one set of shapes, strides and types, and the memory that they need."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, cast

import numpy as np

from emit.arrays.array import Foreign, kind_of
from emit.arrays.memory import Overlaps, refuse_shared
from emit.arrays.view import Number, Scalar, View, reach, row_major
from emit.compiler.overflow import refuse_overflow
from emit.compiler.specialise import Dim3, map_arguments, parameter_names, specialise
from emit.dtypes import as_dtype
from emit.runtime import choices, setting
from emit.runtime.arguments import Arguments
from emit.runtime.card import Card
from emit.runtime.choices import Choice, Json
from emit.runtime.launch import Launch
from emit.target import MAX_CLUSTER, MAX_GRID, MAX_THREADS, Target

Config = TypeVar("Config")
Size: TypeAlias = int | Sequence[int]  # of a grid, a block or a cluster
Result: TypeAlias = View | tuple[View, ...] | None
Planner: TypeAlias = Callable[..., Result]
Options: TypeAlias = Mapping[str, object] | Arguments  # The planner gets the latter, bound, as `call`.

SCRATCH_ALIGN = 256


class Scratch(NamedTuple):
    size: int  # bytes
    zero: bool


@dataclass(eq=False, repr=False)
class Plan:
    """What a call will do.

    Slots count the arguments and then the outputs; scratch has -1, -2 and so on.
    """

    card: Card
    inputs: tuple[View | None, ...]
    names: list[str]
    kernels: list[Launch] = field(default_factory=list)
    config: Any = None
    outputs: list[View] = field(default_factory=list)
    scratch: dict[int, Scratch] = field(default_factory=dict)
    aliases: set[frozenset[int]] = field(default_factory=set)  # pairs of slots that may be one and the same view
    result: int | tuple[int, ...] | None = None
    frames: dict[int, list[Any]] = field(default_factory=dict)  # by device, idle `Frame`s, which are built from plans
    choices: list[Choice] = field(default_factory=list)

    @property
    def target(self) -> Target:
        return self.card.target

    @property
    def sms(self) -> int:
        return self.card.sms

    @functools.cached_property
    def used(self) -> frozenset[int]:
        """The slots that some kernel is given."""
        views = (view for kernel in self.kernels for view in kernel.views.values())
        empty = {view.slot for view in (*self.inputs, *self.outputs) if view and not view.size}
        return frozenset(view.slot for view in views) - empty

    @functools.cached_property
    def written(self) -> frozenset[int]:
        """The slots that some kernel may change."""
        return self.used & {view.slot for kernel in self.kernels for view in kernel.written}

    @functools.cached_property
    def read(self) -> frozenset[int]:
        """The slots that some kernel may read, or add to."""
        return self.used & {view.slot for kernel in self.kernels for view in kernel.read}

    @functools.cached_property
    def pointed_at(self) -> frozenset[int]:
        """The slots that some kernel reaches through pointers which it loads, so that a copy will not do."""
        return self.used & {view.slot for kernel in self.kernels for view in kernel.pointed_at}

    @functools.cached_property
    def scalars(self) -> int:
        """How many numbers a call must give."""
        values = (value for kernel in self.kernels for value in kernel.values.values())
        return max((value.slot + 1 for value in values if isinstance(value, Scalar)), default=0)

    @functools.cached_property
    def scratch_starts(self) -> dict[int, int]:
        """Where each scratch slot starts in the one allocation. Those to be zeroed come first."""
        starts, end = {}, 0
        for slot in sorted(self.scratch, key=lambda slot: not self.scratch[slot].zero):
            starts[slot], end = end, end + self.scratch[slot].size
        return starts

    @functools.cached_property
    def scratch_bytes(self) -> int:
        return sum(scratch.size for scratch in self.scratch.values())

    @functools.cached_property
    def overlaps(self) -> Overlaps:
        views = [view for view in self.inputs if view and view.slot in self.used]
        return Overlaps(views, self.written, self.aliases, self.names)

    def pick(self, arrays: Sequence[object]) -> object:
        """What a call returns, out of its arguments and outputs."""
        if isinstance(self.result, tuple):
            return tuple([arrays[slot] for slot in self.result])
        return None if self.result is None else arrays[self.result]

    def __repr__(self) -> str:
        config = [] if self.config is None else [repr(self.config)]
        scratch = [f"{self.scratch_bytes} bytes of scratch"] if self.scratch else []
        return "\n  ".join([f"Plan for {self.target} with {self.sms} SMs", *config, *map(repr, self.kernels), *scratch])


class Launchable(Protocol):
    """A kernel, in any language."""

    def add_to(self, builder: Builder, args: tuple[object, ...], keywords: dict[str, Any], /) -> None:
        """Add a launch with `Builder.add`. `keywords` holds the constants, and the grid and block if it takes them."""


class Builder:
    """What a planner fills in. It may set `config`, and returns the view, or views, that the caller gets back."""

    target: Target
    sms: int
    config: Any

    def __init__(self, plan: Plan, call: Callable[[], object], forced: Mapping[int, object] | None = None) -> None:
        """`call` describes what is being planned. With `forced`, choices are taken from it by number, not recalled."""
        self._plan, self._call, self._forced = plan, call, forced
        self.target, self.sms, self.config = plan.target, plan.sms, None
        self._earlier_choices = len(plan.choices)
        self._inner_aliases: set[frozenset[View]] | None = None  # in a call that another planner makes

    @property
    def arch_given(self) -> bool:
        """Whether the call named its architecture. A kernel that has never run on a card is used only then."""
        return self._plan.card.named

    @property
    def float64_ratio(self) -> int:
        """How many times longer this card takes over float64 than over float32."""
        return self._plan.card.float64_ratio

    def resident_clusters(self, size: int, blocks_per_sm: int = 1) -> int:
        """How many clusters of `size` blocks run at once, if an SM holds `blocks_per_sm` blocks. 0 if none can run."""
        if min(operator.index(size), operator.index(blocks_per_sm)) < 1:
            raise ValueError(f"size and blocks_per_sm must be at least 1, but they are {size} and {blocks_per_sm}")
        return self._plan.card.resident_clusters(int(size), int(blocks_per_sm))

    def choose(
        self,
        configs: Iterable[Config] | Callable[[], Iterable[Config]],
        *,
        problem: object = None,
        restore: Callable[[Any], Config] | None = None,  # Only its author knows the form of their JSON.
    ) -> Config:
        """The one of `configs` that tuning found fastest on this model of GPU, or else the first.

        `configs` may be a function that yields them, of which an untuned call takes only the first. `problem` is all
        that the best one depends on, by default the planner's name and arguments. `restore` rebuilds a configuration
        from its stored JSON, by default by finding it among `configs`.
        """
        listed = configs if callable(configs) else list(configs).__iter__
        number = len(self._plan.choices)
        if problem is None:
            problem = {"call": self._call(), "choice": number - self._earlier_choices}
        described = choices.plain(problem)

        def find(stored: Json) -> Config:
            for config in listed():
                if choices.spells(stored, config):
                    return config
            raise LookupError(stored)

        if self._forced is None:
            found = choices.recall(self._plan.card, described, restore or find)
        else:
            found = [self._forced[number]] if number in self._forced else []
        for config in found or listed():
            self._plan.choices.append(Choice(described, listed, config, stored=bool(found) and self._forced is None))
            self.config = config if self.config is None else self.config
            return cast(Config, config)
        raise ValueError("choose needs at least one configuration")

    def output(self, shape: int | Sequence[int], dtype: object) -> View:
        """A new row-major array on each call, of the same kind as the arguments."""
        plan, shape = self._plan, _shape(shape)
        plan.outputs.append(View(len(plan.inputs) + len(plan.outputs), as_dtype(dtype), shape, row_major(shape)))
        return plan.outputs[-1]

    def scratch(
        self, shape: int | Sequence[int], dtype: object, strides: Sequence[int] | None = None, *, zero: bool = False
    ) -> View:
        """Memory for the length of one call, row-major by default. `zero` costs a memset before the first launch."""
        shape = _shape(shape)
        strides = row_major(shape) if strides is None else tuple(map(operator.index, strides))
        if len(strides) != len(shape) or min(strides, default=0) < 0:
            raise ValueError(f"scratch of shape {shape} needs as many strides, none negative, but got {strides}")
        view = View(-1 - len(self._plan.scratch), as_dtype(dtype), shape, strides)
        size = (reach(shape, strides)[1] + 1) * view.itemsize if view.size else 1
        self._plan.scratch[view.slot] = Scratch(-(-size // SCRATCH_ALIGN) * SCRATCH_ALIGN, zero)
        return view

    def allow_alias(self, first: View | None, second: View | None) -> None:
        """Let these two arguments be exactly the same array, though one of them is written."""
        if first is None or second is None:
            return
        if self._inner_aliases is None:
            self._plan.aliases.add(frozenset((first.slot, second.slot)))
        else:  # What is safe within one step of an operator need not be safe for the whole.
            self._inner_aliases.add(frozenset((first, second)))

    def launch(
        self,
        kernel: Launchable,
        /,
        *args: object,
        grid: Size | None = None,
        block: Size | None = None,
        cluster: Size | None = None,
        min_blocks: int | None = None,
        **constants: object,
    ) -> None:
        """Add a launch, unless the grid is empty. The arguments are those of the kernel's own `launch`, with views.

        Views and scalars are passed at run time wherever they stand. So are positional ints and floats, in tuples too.
        `min_blocks` takes the place of the kernel's own.
        """
        if not hasattr(kernel, "add_to"):
            raise TypeError(f"launch takes a kernel, but got {kernel!r}; for an operator, use builder.call")
        sizes = {"grid": grid, "block": block, "cluster": cluster, "min_blocks": min_blocks}
        kernel.add_to(self, args, constants | {name: size for name, size in sizes.items() if size is not None})

    def call(self, function: Callable[..., Any], /, *args: object, **keywords: object) -> Any:
        """Add what an operator, or a function of the library, would launch for these views, and return its views."""
        args, keywords = map_arguments(function, args, keywords, _as_argument)
        try:
            with setting.diverted(self._inline):
                return function(*args, **keywords)
        except TypeError as error:
            if any(isinstance(value, Scalar) for value in (*args, *keywords.values())):
                error.add_note("If it needs the value of a Scalar, put that parameter of your planner after a *.")
            raise

    def _inline(
        self, planner: Planner, arrays: Sequence[object], scalars: Sequence[Number], options: Options, *where: object
    ) -> Result:
        """Plan a call, with the arguments of `run`, as a part of this plan."""
        views = [x for x in arrays if x is None or isinstance(x, View)]
        if len(views) < len(arrays):
            raise TypeError("inside a planner, an operator takes views: make each array an argument of the planner")
        names = array_names(planner, len(views), options)
        if isinstance(options, Arguments):
            options, scalars = {"call": options.with_constants()}, ()
        inner = Builder(self._plan, lambda: (planner, views, options), self._forced)
        inner._inner_aliases, start = set(), len(self._plan.kernels)
        with setting.diverted(None):
            result = planner(inner, *views, **options)
        written = [view for launch in self._plan.kernels[start:] for view in launch.written]
        refuse_shared(views, names, written, inner._inner_aliases)
        for launch in self._plan.kernels[start:] if scalars else ():
            for key, value in launch.values.items():
                if isinstance(value, Scalar):  # It counts among the inner call's numbers, which are known by now.
                    given: object = scalars[value.slot]
                    if isinstance(given, Scalar):
                        launch.values[key] = Scalar(given.slot, value.dtype)
                    else:
                        launch.values[key] = value.convert(given)
        self.config = inner.config if self.config is None else self.config
        return result

    def add(
        self,
        function: Callable[..., object],
        args: tuple[object, ...],
        constants: dict[str, object],
        grid: Size,
        block: Size,
        cluster: Size,
        min_blocks: int,
    ) -> None:
        """Trace a thread-level function, and add its launch."""
        grid, block, cluster = as_dim3("grid", grid, 0), as_dim3("block", block, 1), as_dim3("cluster", cluster, 1)
        _check_sizes(grid, block, cluster, self.target)
        if 0 not in grid:
            map_arguments(function, args, constants, _refuse_array)
            traced, values = specialise(function, args, constants, self.target, block, cluster, min_blocks)
            self.append(Launch(traced, grid, values))

    def append(self, launch: Launch) -> None:
        """Add a launch that is already traced, unless its grid is empty."""
        _check_sizes(launch.grid, launch.program.block, launch.program.cluster, self.target)
        if 0 not in launch.grid:
            plan = self._plan
            slots = {view.slot for view in (*plan.inputs, *plan.outputs) if view} | plan.scratch.keys()
            for buffer, view in launch.views.items():
                if view.size and view.slot not in slots:
                    raise ValueError(
                        f"{launch.name} is given a view for {buffer.name} that belongs to no argument, result or"
                        " scratch of this call; a planner cannot keep views from one call for the next"
                    )
            refuse_overflow(launch.program, launch.grid, launch.integers)
            self._plan.kernels.append(launch)


def array_names(planner: Planner, count: int, options: Options) -> list[str]:
    """What errors call a planner's arrays."""
    return options.names() if isinstance(options, Arguments) else parameter_names(planner, count + 1)[1:]


def _as_argument(name: str, value: object, positional: bool) -> object:
    """To the planner that receives it, an element such as `x[0]` is an array of no dimensions like any other."""
    return replace(value) if isinstance(value, View) and not value.ndim else value


def _refuse_array(name: str, value: object, positional: bool) -> object:
    """A numpy array may be a table of constants, by keyword. Any other would be read once, when it was planned."""
    kind = None if isinstance(value, np.generic) else kind_of(value)
    if kind and (positional or kind != "numpy"):
        raise TypeError(f"{name} is an array, but a planner deals in views: make it an argument of the planner")
    return value


def _shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if min(sizes, default=0) < 0:
        raise ValueError(f"no array has the shape {sizes}")
    return sizes


def as_dim3(name: str, value: Foreign, least: int) -> Dim3:
    """A grid, block or cluster as three integers. It may be given as any library's array."""
    try:
        sizes = [operator.index(size) for size in (value if isinstance(value, Sequence) or np.ndim(value) else [value])]
    except TypeError:
        raise TypeError(f"{name} must be an integer or up to three of them, but got {value!r}") from None
    if not 1 <= len(sizes) <= 3 or min(sizes) < least:
        raise ValueError(f"{name} must be one to three integers, each at least {least}, but got {value!r}")
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


def _check_sizes(grid: Dim3, block: Dim3, cluster: Dim3, target: Target) -> None:
    if any(map(operator.gt, grid, MAX_GRID)):
        raise ValueError(f"grid {grid} is past the limit of {MAX_GRID} blocks")
    if prod(block) > MAX_THREADS or block[2] > 64:
        raise ValueError(f"block {block} is past the limit of {MAX_THREADS} threads, and 64 along z")
    if prod(cluster) > MAX_CLUSTER:
        raise ValueError(f"cluster {cluster} is past the limit of {MAX_CLUSTER} blocks")
    if prod(cluster) > 1 and target.sm < 90:
        raise ValueError(f"clusters need sm_90 or later, but the target is {target}")
    if any(map(operator.mod, grid, cluster)):
        raise ValueError(f"grid {grid} counts blocks, so it must be a multiple of cluster {cluster}")
