"""What the public functions return, one module for each kind of result."""

from pathlib import Path
from typing import Literal

Place = Path | str
"""A local path, or a URL."""
FormName = Literal["ckpt", "safetensors", "unified", "checkpoint2", "huggingface", "peft"]
Verdict = Literal["loads", "reshard", "incompatible", "unknown"]
