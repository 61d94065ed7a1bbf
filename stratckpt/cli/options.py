"""Options that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from enum import Enum
from typing import Annotated, Any, Literal, TypedDict

import typer

from stratckpt.options import Degrees, Reading

Command = Callable[..., None]

READING, TARGET, RESOURCES = "Reading a run", "The target", "Resources"
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) *(?:([KMGT])(I)?)?(B)?", re.IGNORECASE)


class Format(str, Enum):
    TEXT = "text"
    JSON = "json"


class Replicas(str, Enum):
    SAMPLE = "sample"
    FULL = "full"
    FIRST = "first"


class Resources(TypedDict):
    jobs: int | None
    memory: int | None


def option(name: str, help: str, panel: str | None = None, metavar: str | None = None) -> Any:
    return typer.Option(name, help=help, rich_help_panel=panel, metavar=metavar, show_default=False)


FormatOption = Annotated[Format, typer.Option("--format", help="How to print the report.")]
Force = Annotated[bool, option("--force", "Replace an existing output.")]
Pretty = Annotated[bool, option("--pretty", "Indent JSON output.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Fold and leave out nothing.")]
Param = Annotated[str | None, option("--param", "Only the tensors that match.", metavar="GLOB")]
NoVerify = Annotated[bool, option("--no-verify", "Do not verify checksums.", READING)]
NoOptimizer = Annotated[bool, option("--no-optimizer", "Leave out optimizer state.", READING)]
Whole = Annotated[bool, option("--whole", "Tensors were saved unsliced.", READING)]
AllowMissing = Annotated[
    bool, option("--allow-missing", "Go on when the weights lack listed parameters.", READING)
]
StrategyOption = Annotated[
    str | None, option("--strategy", "Its strategy, if not beside it.", READING, "STRATEGY")
]
StepOption = Annotated[
    str | None, option("--step", "STEP or EPOCH_STEP. Default: the latest whole one.", READING, "N")
]
Config = Annotated[
    str | None, option("--config", "The YAML of the job that saved it.", READING, "JOB")
]
Devices = Annotated[
    int | None,
    option("--devices", "For a pynative YAML, which does not state its dp.", metavar="N"),
]
Fused = Annotated[
    list[str] | None,
    option(
        "--fused",
        "Rows are segments in this ratio, grouped per model-parallel rank. Repeatable.",
        READING,
        "GLOB=RATIO",
    ),
]
OptShard = Annotated[str | None, option("--opt-shard", "Optimizer sharding.", TARGET, "full|off|N")]
OptExclude = Annotated[
    list[str] | None,
    option("--opt-exclude", "Never optimizer-sharded. Repeatable.", TARGET, "GLOB"),
]
OptThreshold = Annotated[
    int | None, option("--opt-threshold", "parallel_optimizer_threshold.", TARGET, "KIB")
]
Like = Annotated[
    str | None, option("--like", "Shows the cuts that the source cannot.", TARGET, "STRATEGY")
]


def with_groups(**builders: Callable[..., object]) -> Callable[[Command], Command]:
    """Give a command each builder's options, and call it with what the builder makes of them."""
    options = {name: inspect.signature(build).parameters for name, build in builders.items()}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**given: object) -> None:
            built = {
                name: build(**{key: given.pop(key) for key in options[name]})
                for name, build in builders.items()
            }
            command(**given, **built)

        own = inspect.signature(command).parameters
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for name in own
            for parameter in (options[name].values() if name in options else [own[name]])
        ]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def header_options(
    strategy: StrategyOption = None,
    step: StepOption = None,
    whole: Whole = False,
    config: Config = None,
) -> Reading:
    return Reading(strategy=strategy, step=step, whole=whole, config=config)


def reading_options(
    config: Config = None,
    strategy: StrategyOption = None,
    step: StepOption = None,
    no_optimizer: NoOptimizer = False,
    allow_missing: AllowMissing = False,
    replicas: Annotated[
        Replicas,
        option("--replicas", "Compare copies by a sample (default), in full, or not.", READING),
    ] = Replicas.SAMPLE,
    no_verify: NoVerify = False,
    whole: Whole = False,
    fused: Fused = None,
    fused_fixed: Annotated[
        list[str] | None,
        option("--fused-fixed", "Fused rows that stay in order. Repeatable.", READING, "GLOB"),
    ] = None,
) -> Reading:
    return Reading(
        strategy=strategy,
        step=step,
        optimizer=not no_optimizer,
        allow_missing=allow_missing,
        replicas=replicas.value,
        verify=not no_verify,
        whole=whole,
        fused=fused or (),
        fused_fixed=fused_fixed or (),
        config=config,
    )


def optimizer_options(
    opt_shard: OptShard = None,
    opt_exclude: OptExclude = None,
    opt_threshold: OptThreshold = None,
    like: Like = None,
) -> Degrees:
    return Degrees(
        opt_shard=_sharding(opt_shard),
        opt_exclude=opt_exclude or (),
        opt_threshold_kib=opt_threshold,
        like=like,
    )


def resource_options(
    jobs: Annotated[int | None, option("--jobs", "Threads.", RESOURCES, "N")] = None,
    memory: Annotated[
        str | None, option("--memory", "For buffers. Default: 64M.", RESOURCES, "SIZE")
    ] = None,
) -> Resources:
    return Resources(jobs=jobs, memory=None if memory is None else parse_size(memory))


def parse_size(text: str) -> int:
    """
    >>> parse_size("64M"), parse_size("1.5 KiB"), parse_size("2kB"), parse_size("4096")
    (67108864, 1536, 2000, 4096)
    """
    if not (parts := _SIZE.fullmatch(text.strip())):
        raise typer.BadParameter(f"{text!r} is not a size, such as 256M", param_hint="--memory")
    number, prefix, binary, unit = parts.groups()
    base = 1000 if unit and not binary else 1024
    return int(float(number) * base ** " KMGT".index((prefix or " ").upper()))


def _sharding(text: str | None) -> Literal["full", "off"] | int | None:
    if text is None:
        return None
    if text in ("full", "off"):
        return "full" if text == "full" else "off"
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise typer.BadParameter(f"{text!r} is not full, off or a number", param_hint="--opt-shard")
    return "off" if int(text) == 1 else int(text)
