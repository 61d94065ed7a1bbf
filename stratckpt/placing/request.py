"""From the degrees that a user gives to a whole parallelism. What is left out stays as it was."""

from dataclasses import replace

from stratckpt.errors import StratckptError
from stratckpt.jobs.parallelism import (
    Chunks,
    Parallelism,
    StagingError,
    even_chunks,
    in_rounds,
    offset_chunks,
)
from stratckpt.options import Degrees
from stratckpt.origin.evidence import Evidence
from stratckpt.text import counted


def requested(source: Evidence, degrees: Degrees, layers: int, devices: int | None) -> Parallelism:
    """The source's parallelism with these degrees. `devices` gives dp, unless they do."""
    old = source.parallelism
    if degrees.cp:
        old = replace(old, dp=old.dp // source.shown_cp, cp=old.cp * source.shown_cp)
    pp, interleave = pipeline_of(old, degrees)
    threshold = degrees.opt_threshold_kib
    new = replace(
        old,
        dp=degrees.dp or old.dp,
        cp=degrees.cp or old.cp,
        mp=degrees.mp or old.mp,
        ep=degrees.ep or old.ep,
        opt_shard=degrees.opt_shard or old.opt_shard,
        opt_threshold_kib=old.opt_threshold_kib if threshold is None else threshold,
    )
    if degrees.pp and not source.job:  # A stated pp deals the layers evenly, unless a YAML does.
        new = replace(new, chunks=())
    new = staged(new, pp, interleave, degrees, layers)
    if devices and not degrees.dp:
        new = replace(new, dp=max(devices * new.dp // new.devices, 1))
    if devices not in (None, new.devices):
        raise StratckptError(
            f"{new.setting.degrees} is for {counted(new.devices, 'device')}, "
            f"but --devices is {devices}"
        )
    return new


def staged(
    old: Parallelism, pp: int, interleave: int, degrees: Degrees, layers: int
) -> Parallelism:
    """`old` with this pp and interleaving. If those are unchanged, so are its layers' stages."""
    is_dealt_anew = (
        degrees.stage_layers or degrees.offset is not None or (layers and not old.chunks)
    )
    if (pp, interleave) == (old.pp, old.interleave) and not is_dealt_anew:
        return old
    return replace(
        old,
        pp=pp,
        interleave=interleave,
        chunks=_chunks(degrees, layers, pp, interleave),
        folds_back=old.folds_back and interleave == 2,
    )


def pipeline_of(old: Parallelism, degrees: Degrees) -> tuple[int, int]:
    """pp and the interleaving, which a list of layers or of offsets shows too."""
    pp, interleave, offset = degrees.pp, degrees.interleave, degrees.offset
    if degrees.stage_layers:
        interleave = interleave or 1
        pp = pp or max(len(degrees.stage_layers) // interleave, 1)
    elif offset and not isinstance(offset, int):
        first = offset[0]
        pp = pp or (len(offset) if isinstance(first, int) else len(first))
        interleave = interleave or (1 if isinstance(first, int) else len(offset))
    pp = pp or old.pp
    if pp == 1 and (interleave or 1) > 1:
        raise StratckptError(f"--interleave {interleave} needs more than one stage")
    return pp, 1 if pp == 1 else interleave or old.interleave


def _chunks(degrees: Degrees, layers: int, pp: int, interleave: int) -> Chunks:
    if counts := list(degrees.stage_layers):
        if len(counts) != pp * interleave:
            rounds = f" and --interleave is {interleave}" * (interleave > 1)
            stages = counted(len(counts), "stage")
            raise StratckptError(f"--stage-layers has {stages}, but --pp is {pp}{rounds}")
        if sum(counts) != layers or min(counts) < 0:
            has = counted(layers, "layer")
            raise StratckptError(f"--stage-layers adds up to {sum(counts)}; the model has {has}")
        return in_rounds(counts, pp)
    if degrees.offset is not None:
        try:
            if pp == 1 and degrees.offset not in (0, [0], (0,)):
                raise StagingError("with one stage it can only be 0")
            return offset_chunks(degrees.offset, layers, pp, interleave)
        except StagingError as error:
            raise StratckptError(f"--offset: {error.message}", hint=error.hint) from None
    if pp * interleave > max(layers, 1):
        rounds = f" {interleave} times" * (interleave > 1)
        raise StratckptError(
            f"{counted(layers, 'numbered layer')} cannot fill {pp} stages{rounds}",
            hint="pick a smaller --pp or --interleave, or leave the ends without layers by "
            "--stage-layers",
        )
    return even_chunks(layers, pp, interleave) if layers else ()
