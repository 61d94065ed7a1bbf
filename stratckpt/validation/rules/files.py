"""FIL and SCH: whether a file is what it should be."""

from collections import Counter
from collections.abc import Iterator

from stratckpt.findings import Fault, Problem
from stratckpt.strategy.files import StrategyFile
from stratckpt.text import counted
from stratckpt.validation.registry import WARNING, Checks, fault_rule

FILE = Checks[StrategyFile]()

fault_rule(
    "FIL001",
    Fault.UNREADABLE,
    """A file is empty, cut short, corrupt, encrypted or past a limit.

    This covers JSON that does not parse or that repeats a key, and a weight file whose header
    disagrees with its length.
    """,
)
fault_rule(
    "FIL002",
    Fault.WRONG_KIND,
    """A file is not the kind that its name or place suggests.

    Strategies and weights both end in .ckpt, and a profiler's parallel_strategy_N.json is not a
    strategy. In a folder, other JSON is skipped unless its name has "strategy" in it.
    """,
)
fault_rule(
    "SCH001",
    Fault.SCHEMA,
    """A field is missing, unknown or of the wrong type.

    JSON is checked against the schemas in schemas/, and protobuf for its required fields. The
    fields that old releases did not write are optional.
    """,
)


@FILE.rule("SCH002")
def duplicate_name(file: StrategyFile) -> Iterator[Problem]:
    """A protobuf file lists a parameter or an operator twice.

    Readers keep one of the entries without saying which. An operator's name may recur in
    different stages.
    """
    parameters = Counter((name, None) for name, _ in file.parameters)
    operators = Counter((name, stage) for name, stage, _ in file.operators)
    for (name, _), count in (*parameters.items(), *operators.items()):
        if count > 1:
            message = f"it is listed {count} times; expected once"
            yield Problem(message, file.path, name, count, 1, "remove all but the right entry")


@FILE.rule("SCH003", WARNING)
def shapes_incomplete(file: StrategyFile) -> Iterator[Problem]:
    """A JSON strategy lacks tensor shapes.

    MindSpore's compiler needs tensor_shape to load JSON. Its Python tools and stratckpt do not.
    """
    absent = sum(spec.tensor_shape is None for _, spec in file.parameters)
    if absent and file.path.suffix.lower() == ".json":
        yield Problem(
            f"no tensor_shape in {counted(absent, 'layout')}",
            file.path,
            actual=len(file.parameters) - absent,
            expected=len(file.parameters),
            hint="`stratckpt convert --shapes-from RUN` adds them",
        )
