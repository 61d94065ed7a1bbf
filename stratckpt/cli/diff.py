"""`stratckpt diff`."""

from dataclasses import replace
from enum import Enum
from typing import Annotated

import typer

from stratckpt.cli import options
from stratckpt.cli.options import READING, Format, Resources, option, with_groups
from stratckpt.options import Reading

DIFFERENT = 1


class Sort(str, Enum):
    NAME = "name"
    CHANGE = "change"


def side_options(
    strategy_a: Annotated[
        str | None,
        option("--strategy-a", "A's strategy, if it is not in A's folder.", READING, "STRATEGY"),
    ] = None,
    strategy_b: Annotated[
        str | None, option("--strategy-b", "The same for B.", READING, "STRATEGY")
    ] = None,
    step_a: Annotated[
        str | None, option("--step-a", "The save of A to read, as 120 or 3_120.", READING, "STEP")
    ] = None,
    step_b: Annotated[str | None, option("--step-b", "The same for B.", READING, "STEP")] = None,
    whole_a: Annotated[
        bool, option("--whole-a", "A's files hold whole tensors, not shards.", READING)
    ] = False,
    whole_b: Annotated[bool, option("--whole-b", "The same for B.", READING)] = False,
    config: options.ConfigOption = None,
    no_optimizer: options.NoOptimizer = False,
    fused: options.Fused = None,
    fused_fixed: Annotated[
        list[str] | None,
        option("--fused-fixed", "Fused weights whose rows are in a fixed order.", READING, "GLOB"),
    ] = None,
    names: options.NamesOption = None,
    model_option: options.ModelOption = None,
) -> tuple[Reading, Reading]:
    both = Reading(
        optimizer=not no_optimizer,
        fused=fused or (),
        fused_fixed=fused_fixed or (),
        names=names.value if names else None,
        model_options=options.parse_model_options(model_option),
    )
    return (
        replace(both, strategy=strategy_a, step=step_a, whole=whole_a, config=config),
        replace(both, strategy=strategy_b, step=step_b, whole=whole_b),
    )


@with_groups(sides=side_options, resources=options.resource_options)
def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="The earlier strategy, run or job.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The later one.")],
    sides: tuple[Reading, Reading],
    resources: Resources,
    param: options.Param = None,
    values: Annotated[
        bool,
        option("--values", "Compare the values of two runs' tensors, instead of their layouts."),
    ] = False,
    atol: Annotated[
        float, option("--atol", "With --values, the absolute tolerance.", metavar="X")
    ] = 0,
    rtol: Annotated[
        float, option("--rtol", "With --values, the tolerance relative to B.", metavar="X")
    ] = 0,
    sort: Annotated[
        Sort | None, option("--sort", "With --values, the order; by change, the largest is first.")
    ] = None,
    devices: options.Devices = None,
    verbose: options.Verbose = False,
    output_format: options.FormatOption = Format.TEXT,
) -> None:
    """Say what changed between two jobs, or between their weights. Exits 1 if anything did.

    `stratckpt diff old/strategy new/strategy`

    `stratckpt diff --values output resharded`
    """
    from stratckpt.api import inspecting as api
    from stratckpt.api.values import diff_values
    from stratckpt.report.console import fields_of, print_json
    from stratckpt.report.diff import print_strategy_diff, print_value_diff
    from stratckpt.report.progress import progress_bar
    from stratckpt.results.changes import StrategyDiff
    from stratckpt.results.values import ValueDiff

    result: StrategyDiff | ValueDiff
    if values:
        with progress_bar() as progress:
            result = diff_values(
                a,
                b,
                param=param,
                atol=atol,
                rtol=rtol,
                sort=sort.value if sort else "name",
                reading_a=sides[0],
                reading_b=sides[1],
                progress=progress,
                **resources,
            )
    elif atol or rtol or sort:
        raise typer.BadParameter("--atol, --rtol and --sort go with --values")
    else:
        result = api.diff(
            a, b, param=param, reading_a=sides[0], reading_b=sides[1], devices=devices
        )
    if output_format is Format.JSON:
        print_json(fields_of(result, "equal"))
    elif isinstance(result, ValueDiff):
        print_value_diff(result)
    else:
        print_strategy_diff(result, verbose=verbose)
    raise typer.Exit(0 if result.equal else DIFFERENT)
