"""`stratckpt validate` and `stratckpt rules`."""

from dataclasses import replace
from enum import Enum
from functools import partial
from typing import Annotated

import typer

from stratckpt.cli import options
from stratckpt.cli.options import Resources, option, with_groups
from stratckpt.options import Reading

FOUND_ERRORS = 1


class FindingFormat(str, Enum):
    TEXT = "text"
    JSON = "json"
    GITHUB = "github"
    JUNIT = "junit"


class RuleFormat(str, Enum):
    TEXT = "text"
    JSON = "json"
    MARKDOWN = "markdown"


@with_groups(reading=options.header_options, resources=options.resource_options)
def validate(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH...", help="Files, folders, runs and jobs' YAMLs."),
    ] = None,
    *,
    reading: Reading,
    resources: Resources,
    devices: Annotated[
        int | None,
        option("--devices", "The number of devices that the job must have.", metavar="N"),
    ] = None,
    resumes: Annotated[
        str | None,
        option(
            "--resumes", "The run whose save each job must go on from, as it is.", metavar="RUN"
        ),
    ] = None,
    deep: Annotated[
        bool,
        option(
            "--deep",
            "Read every byte, to check checksums and replicas, and to find NaN and infinity.",
        ),
    ] = False,
    strict: Annotated[bool, option("--strict", "Fail on warnings too.")] = False,
    select: Annotated[
        list[str] | None, option("--select", "Only these rules, as in LAY,RUN002.", metavar="CODES")
    ] = None,
    ignore: Annotated[
        list[str] | None, option("--ignore", "Skip these rules.", metavar="CODES")
    ] = None,
    pre_commit: Annotated[
        bool,
        option(
            "--pre-commit",
            "Also check the other files of each changed file's job, and look for a stage that "
            "was deleted since git's HEAD.",
        ),
    ] = False,
    allow_missing: options.AllowMissing = False,
    output_format: Annotated[
        FindingFormat, typer.Option("--format", help="How to print the findings.")
    ] = FindingFormat.TEXT,
) -> None:
    """Find what is wrong with jobs, strategies, group files and runs. Exits 1 on errors.

    `stratckpt validate output --devices 64`
    `stratckpt validate job.yaml --resumes output`
    """
    from stratckpt.api import inspecting as api
    from stratckpt.report import findings
    from stratckpt.report.console import fields_of, print_json
    from stratckpt.report.progress import progress_bar

    with progress_bar() as progress:
        check = partial(
            api.validate,
            devices=devices,
            resumes=resumes,
            deep=deep,
            strict=strict,
            select=select or (),
            ignore=ignore or (),
            reading=replace(reading, allow_missing=allow_missing),
            progress=progress,
            **resources,
        )
        if pre_commit:
            from stratckpt.workflows.pre_commit import validate_commit

            result = validate_commit(
                paths or (), check, devices=devices, select=select or (), ignore=ignore or ()
            )
        else:
            result = check(paths or ())
    if output_format is FindingFormat.JSON:
        print_json(fields_of(result, "ok"))
    elif output_format is FindingFormat.GITHUB:
        findings.print_github(result)
    elif output_format is FindingFormat.JUNIT:
        findings.print_junit(result)
    else:
        findings.print_text(result)
    raise typer.Exit(0 if result.ok else FOUND_ERRORS)


def rules(
    code: Annotated[
        str | None,
        typer.Argument(metavar="CODE", help="A rule's code or name, or a prefix such as LAY."),
    ] = None,
    output_format: Annotated[
        RuleFormat, typer.Option("--format", help="How to print the rules.")
    ] = RuleFormat.TEXT,
) -> None:
    """List the rules of `validate`, or explain one."""
    from stratckpt.report.console import print_json
    from stratckpt.report.rules import markdown, print_rules
    from stratckpt.validation.catalogue import rules_matching

    chosen = rules_matching([code] if code else [])
    if output_format is RuleFormat.JSON:
        print_json({"rules": chosen})
    elif output_format is RuleFormat.MARKDOWN:
        print(markdown(chosen), end="")
    else:
        print_rules(chosen, explained=bool(code))
