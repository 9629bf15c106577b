"""The families of GEMM kernels, and what they share: the choice among them, tuning, and splitting K."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, TypeAlias

from emit.dtypes import DType
from emit.kernels.gemm import stored_choices
from emit.kernels.gemm.blackwell import plan as blackwell
from emit.kernels.gemm.blackwell.plan import BlackwellConfig
from emit.kernels.gemm.direct import plan as direct
from emit.kernels.gemm.given import checked_config
from emit.kernels.gemm.hopper import choice as hopper_choice
from emit.kernels.gemm.hopper import plan as hopper
from emit.kernels.gemm.hopper.config import HopperConfig
from emit.kernels.gemm.hopper.from_core import from_mma_core
from emit.kernels.gemm.mma_core import MmaCore
from emit.kernels.gemm.portable import choice as portable_choice
from emit.kernels.gemm.portable import plan as portable
from emit.kernels.gemm.problem import Problem, Term
from emit.ops import Builder
from emit.parts import Epilogue, split_sums
from pycute import ceil_div

Config: TypeAlias = BlackwellConfig | HopperConfig | MmaCore


class Design(NamedTuple):
    """A family's kernel for one problem."""

    config: Config  # with no choice left open, and no more splits than K has steps
    problem: Problem  # on the operands that the kernel reads, which may have been repacked or exchanged
    sum_type: DType
    launch: Callable[[Problem], None]  # takes that problem, or the one whose result is the partial sums


class Family(NamedTuple):
    serves: Callable[[Problem, Builder], bool]
    owns: Callable[[Config], bool]
    design: Callable[[Builder, Problem, Config | None], Design]  # with no configuration, the model picks one
    # For tuning, the likeliest first. A family with none is never stored, so a call cannot get it without asking.
    candidates: Callable[[Problem, Builder], Iterable[HopperConfig | MmaCore]] | None


def _blackwell(builder: Builder, problem: Problem, given: Config | None) -> Design:
    assert given is None or isinstance(given, BlackwellConfig)
    config, problem = blackwell.design(builder, problem, given)
    return Design(config, problem, problem.sum_type, lambda part: blackwell.launch(builder, part, config))


def _hopper(builder: Builder, problem: Problem, given: Config | None) -> Design:
    assert not isinstance(given, BlackwellConfig)
    hopper.require(problem, builder.target)
    problem = hopper.prepare(builder, problem)
    config = from_mma_core(given, problem) if isinstance(given, MmaCore) else given
    config = config or hopper_choice.choose(problem, builder)
    hopper.check(config, problem, builder)
    config = hopper.fitted_to(problem, config)
    return Design(
        replace(given, splits=config.splits) if isinstance(given, MmaCore) else config,
        problem,
        problem.sum_type,
        lambda part: hopper.launch(builder, part, config),
    )


def _direct(builder: Builder, problem: Problem, given: Config | None) -> Design:
    core = given if isinstance(given, MmaCore) else direct.choose(problem, builder.sms)
    core = replace(core, splits=min(core.splits, ceil_div(problem.sizes[2], core.tile[2])))
    problem, dealing = direct.prepare(problem, core)
    return Design(core, problem, problem.sum_type, lambda part: direct.launch(builder, part, core, dealing))


def _portable(builder: Builder, problem: Problem, given: Config | None) -> Design:
    m, n, k, _ = problem.sizes
    if not isinstance(given, MmaCore):
        term = Term(portable.repacked(builder, problem.a, n), portable.repacked(builder, problem.b, m))
        problem = problem._replace(terms=(term,))
        given = portable_choice.choose(_planes(problem), builder)
    given = replace(given, splits=min(given.splits, ceil_div(k, given.tile[2])))
    design = portable.design_for(builder, problem, given)
    config = replace(given, warp=design.core.warp, instruction=design.core.instruction)
    return Design(
        config, problem, portable.partial_type(problem, design), lambda part: portable.launch(builder, part, design)
    )


def _portable_candidates(problem: Problem, builder: Builder) -> Iterable[MmaCore]:
    return portable_choice.candidates(_planes(problem), builder)


def _planes(problem: Problem) -> portable_choice.Work:
    return portable_choice.Work(
        portable.planes(problem.a), portable.planes(problem.b), portable.planes(problem.d), problem.math
    )


def _uses_tma(config: Config) -> bool:
    return isinstance(config, HopperConfig) or (isinstance(config, MmaCore) and config.mainloop == "tma")


# The fastest come first.
FAMILIES = (
    Family(
        lambda problem, builder: builder.arch_given and blackwell.can_serve(problem, builder.target),
        lambda config: isinstance(config, BlackwellConfig),
        _blackwell,
        None,
    ),
    Family(
        lambda problem, builder: hopper.serves(problem, builder.target), _uses_tma, _hopper, hopper_choice.candidates
    ),
    Family(
        lambda problem, builder: direct.serves(problem),
        lambda config: isinstance(config, MmaCore) and config.mainloop == "direct",
        _direct,
        lambda problem, builder: chain(direct.neighbours(problem, builder.sms), _portable_candidates(problem, builder)),
    ),
    Family(lambda problem, builder: True, lambda config: True, _portable, _portable_candidates),
)


def plan_problem(builder: Builder, problem: Problem, given: object = None) -> None:
    """Hand a problem to the family that the `given` configuration names, or else to the fastest that serves it."""
    config = None if given is None else checked_config(given)
    family = next(family for family in FAMILIES if family.serves(problem, builder))
    if config is None and len(problem.terms) == 1 and (candidates := family.candidates):
        config = stored_choices.remembered(builder, problem, lambda: candidates(problem, builder))
    if config is not None:
        family = next(family for family in FAMILIES if family.owns(config))
    design = family.design(builder, problem, config)
    builder.config = design.config
    if design.config.splits == 1 or problem.a.dtype.kind == "c":  # A complex product adds up its own splits.
        design.launch(design.problem)
    else:
        d, epilogue = design.problem.d, design.problem.epilogue
        with split_sums(builder, d, epilogue, design.config.splits, design.sum_type) as partials:
            design.launch(design.problem._replace(d=partials, epilogue=Epilogue()))
