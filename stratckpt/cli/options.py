"""Options that several commands share."""

from enum import Enum
from typing import Annotated

import typer


class Format(str, Enum):
    TEXT = "text"
    JSON = "json"


FormatOption = Annotated[Format, typer.Option("--format", help="How to print the report.")]
