"""Options that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from enum import Enum
from typing import Annotated, Any, Literal, TypedDict

import typer

from stratckpt.options import Degrees, Reading

CommandFunction = Callable[..., None]

READING, TARGET, RESOURCES = "Reading a run", "The target", "Resources"
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) *(?:([KMGT])(I)?)?(B)?", re.IGNORECASE)


class Format(str, Enum):
    TEXT = "text"
    JSON = "json"


class Replicas(str, Enum):
    SAMPLE = "sample"
    FULL = "full"
    FIRST = "first"


class NamesChoice(str, Enum):
    MINDFORMERS = "mindformers"


class Resources(TypedDict):
    jobs: int | None
    memory: int | None


def option(name: str, help: str, panel: str | None = None, metavar: str | None = None) -> Any:
    """A typer option. `panel` is its heading on the help page, which lists an enum's choices."""
    return typer.Option(name, help=help, rich_help_panel=panel, metavar=metavar)


FormatOption = Annotated[Format, typer.Option("--format", help="How to print the report.")]
Force = Annotated[bool, option("--force", "Replace an existing output.")]
Pretty = Annotated[bool, option("--pretty", "Indent JSON output.")]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="List every item, without folding similar ones.")
]
Param = Annotated[
    str | None, option("--param", "Only the tensors whose names match.", metavar="GLOB")
]
NoVerify = Annotated[bool, option("--no-verify", "Do not verify checksums.", READING)]
NoOptimizer = Annotated[bool, option("--no-optimizer", "Leave out optimizer state.", READING)]
Whole = Annotated[
    bool, option("--whole", "Each file holds whole tensors, not shards (integrated_save).", READING)
]
AllowMissing = Annotated[
    bool,
    option(
        "--allow-missing", "Go on if the weights lack parameters that the strategy lists.", READING
    ),
]
StrategyOption = Annotated[
    str | None,
    option(
        "--strategy", "The run's strategy, if it is not in the run's folder.", READING, "STRATEGY"
    ),
]
StepOption = Annotated[
    str | None,
    option(
        "--step",
        "The save to read: a global step, or a name such as 3_120. Default: the newest whole one.",
        READING,
        "STEP",
    ),
]
Accept = Annotated[
    list[str] | None,
    option("--accept", "Go on past the refusal that has this code. Repeatable.", metavar="CODE"),
]
ConfigOption = Annotated[
    str | None,
    option(
        "--config", "The YAML that saved the source. Default: its own job.yaml.", READING, "JOB"
    ),
]
Devices = Annotated[
    int | None,
    option(
        "--devices",
        "The number of devices, which a pynative YAML does not state.",
        metavar="N",
    ),
]
NewBatch = Annotated[
    int | None,
    option("--new-batch", "Go on with this global batch, in place of the saved one.", TARGET, "N"),
]
Fused = Annotated[
    list[str] | None,
    option(
        "--fused",
        "These tensors' rows are segments in this ratio, such as q:k:v, and each "
        "model-parallel rank holds a part of every segment. Repeatable.",
        READING,
        "GLOB=RATIO",
    ),
]
NamesOption = Annotated[
    NamesChoice | None,
    option("--names", "Translate a Hugging Face model's names and row order.", READING),
]
ModelOption = Annotated[
    list[str] | None,
    option(
        "--model-option",
        "With --names, a key of the job's model, such as qkv_concat=true. Repeatable.",
        READING,
        "KEY=VALUE",
    ),
]
OptShard = Annotated[
    str | None,
    option(
        "--opt-shard",
        "Shard the optimizer over all replicas, not at all, or over N of them.",
        TARGET,
        "full|off|N",
    ),
]
OptExclude = Annotated[
    list[str] | None,
    option(
        "--opt-exclude",
        "Keep these parameters out of optimizer sharding. Repeatable.",
        TARGET,
        "GLOB",
    ),
]
OptThreshold = Annotated[
    int | None,
    option(
        "--opt-threshold",
        "Shard the optimizer only for parameters of at least this size.",
        TARGET,
        "KIB",
    ),
]
Like = Annotated[
    str | None,
    option(
        "--like",
        "Another strategy of this model, for a source saved with mp 1.",
        TARGET,
        "STRATEGY",
    ),
]


def with_groups(**builders: Callable[..., object]) -> Callable[[CommandFunction], CommandFunction]:
    """Replace each named parameter of a command with the options of a builder function.

    When the command runs, that parameter gets what the builder returns for those options.
    """
    options = {name: inspect.signature(build).parameters for name, build in builders.items()}

    def decorate(command: CommandFunction) -> CommandFunction:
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
    config: ConfigOption = None,
) -> Reading:
    return Reading(strategy=strategy, step=step, whole=whole, config=config)


def reading_options(
    config: ConfigOption = None,
    strategy: StrategyOption = None,
    step: StepOption = None,
    no_optimizer: NoOptimizer = False,
    allow_missing: AllowMissing = False,
    replicas: Annotated[
        Replicas,
        option(
            "--replicas",
            "Compare copied bytes with a second replica and sample the rest; compare every replica "
            "in full; or trust the first.",
            READING,
        ),
    ] = Replicas.SAMPLE,
    no_verify: NoVerify = False,
    whole: Whole = False,
    fused: Fused = None,
    fused_fixed: Annotated[
        list[str] | None,
        option(
            "--fused-fixed",
            "These fused tensors' rows have the same order for every mp. Repeatable.",
            READING,
            "GLOB",
        ),
    ] = None,
    names: NamesOption = None,
    model_option: ModelOption = None,
    accept: Accept = None,
) -> Reading:
    return Reading(
        accept=accept or (),
        names=names.value if names else None,
        model_options=parse_model_options(model_option),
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
    jobs: Annotated[int | None, option("--jobs", "The number of threads.", RESOURCES, "N")] = None,
    memory: Annotated[
        str | None,
        option("--memory", "Memory for buffers. Default: 64M; for URLs, 256M.", RESOURCES, "SIZE"),
    ] = None,
) -> Resources:
    return Resources(jobs=jobs, memory=None if memory is None else parse_size(memory))


def parse_size(text: str, flag: str = "--memory") -> int:
    """
    >>> parse_size("64M"), parse_size("1.5 KiB"), parse_size("2kB"), parse_size("4096")
    (67108864, 1536, 2000, 4096)
    """
    if not (parts := _SIZE.fullmatch(text.strip())):
        raise typer.BadParameter(f"{text!r} is not a size, such as 256M", param_hint=flag)
    number, prefix, binary, unit = parts.groups()
    base = 1000 if unit and not binary else 1024
    return int(float(number) * base ** " KMGT".index((prefix or " ").upper()))


def parse_model_options(given: list[str] | None) -> dict[str, object]:
    """
    >>> parse_model_options(["qkv_concat=True", "num_nextn_predict_layers=0"])
    {'qkv_concat': True, 'num_nextn_predict_layers': 0}
    """
    options: dict[str, object] = {}
    for text in given or ():
        if not (parts := re.fullmatch(r"(\w+)=(?:(true|false)|([0-9]{1,9}))", text, re.IGNORECASE)):
            message = f"{text!r} is not KEY=true, KEY=false or KEY=NUMBER"
            raise typer.BadParameter(message, param_hint="--model-option")
        options[parts[1]] = int(parts[3]) if parts[3] else parts[2].lower() == "true"
    return options


def _sharding(text: str | None) -> Literal["full", "off"] | int | None:
    if text is None:
        return None
    if text in ("full", "off"):
        return "full" if text == "full" else "off"
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise typer.BadParameter(f"{text!r} is not full, off or a number", param_hint="--opt-shard")
    return "off" if int(text) == 1 else int(text)
