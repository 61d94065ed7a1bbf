"""Giving a strategy file the tensor shapes that its JSON form needs."""

from dataclasses import replace

from stratckpt.checkpoint.outline import Outline
from stratckpt.core import names
from stratckpt.core.mesh import LayoutError
from stratckpt.errors import StratckptError
from stratckpt.strategy.files import LayoutItem, StrategyFile
from stratckpt.strategy.spec import LayoutSpec


def with_shapes(file: StrategyFile, source: Outline) -> StrategyFile:
    """`file` with each `tensor_shape` as the compiler records it, and flattened maps nested."""
    tensors = source.checkpoint.tensors if source.checkpoint else {}
    known = tensors.keys() | source.shapes.keys()

    def shaped(name: str, spec: LayoutSpec) -> LayoutSpec:
        name = name if name in known else names.parameter_of(name, known) or name
        if name not in known:
            return spec
        if name in tensors:
            shape, written = tensors[name].shape, None
        else:
            other = next(iter(source.strategy.parameters[name].values()))
            other = other.regrouped(spec.ndim) if other.ndim > spec.ndim else other
            shape, written = other.shape or (), other.tensor_shape if other.is_manual else None
        spec = spec.fitted(shape)
        if blocks := spec.layout.row_blocks:  # Each rank records its own block times their number.
            if file.rank is not None or written is None:
                rank = (file.rank or 0) % spec.devices
                block = spec.layout.without_optimizer_shards().box(shape, rank).shape[0]
                written = (block * len(blocks), *shape[1:])
            shape = written
        return replace(spec, tensor_shape=shape)

    parameters = []
    for written, (_, (name, spec)) in zip(file.parameters, file.staged_parameters(), strict=True):
        try:
            parameters.append(LayoutItem(written.name, shaped(name, spec)))
        except LayoutError as error:
            hint = "--shapes-from takes a run or a JSON strategy of the same model"
            raise StratckptError(f"{name}: {error.message}", where=file.path, hint=hint) from None
    return replace(file, parameters=tuple(parameters))
