"""A job of the graph trainer, as keys of the pynative one. Degrees are set afterwards."""

from math import inf
from typing import Any

from stratckpt.jobs import keys
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.jobs.translation import shared, table
from stratckpt.jobs.translation.carrier import Carrier
from stratckpt.models import Model

_SCHEDULE = {"type": "CosineWithWarmUpLR", "learning_rate": 5e-5, "lr_end": 0.0, "warmup_ratio": 0}
"""That of a job which states none."""
_LOADER = keys.KEYS["graph"]["data_loader"]
_WRAPPERS = ("MFTrainOneStepCell", "MFPipelineWithLossScaleCell")
_COLUMNS = ["input_ids", "labels", "loss_mask", "position_ids"]
_OF_HUGGING_FACE_ONLY = ("auto_map", "transformers_version", "_name_or_path")


def carry_to_pynative(carrier: Carrier, model: Model, old: Parallelism, batch_size: int) -> None:
    _saving(carrier)
    _loading(carrier)
    carrier.put("training.global_batch_size", batch_size)
    _clipping(carrier, model, old)
    if shared.carry_optimizer(carrier) == "Muon":
        carrier.put("optimizer.eps", table.MUON_EPSILON)
    loader = _data(carrier)
    _schedule(carrier, loader, batch_size)
    shared.carry(carrier, table.PAIRS)
    _parallelism(carrier, model)
    _model(carrier, model)


def _saving(carrier: Carrier) -> None:
    saver = carrier.take(table.SAVER, {})
    folder = carrier.take("checkpoint.save_path") or saver.get("directory")
    output = carrier.take("output_dir", "./output")
    carrier.put("checkpoint.enable_save", bool(saver))
    # Not its checkpoint/, so that `resume` finds the saves of both trainers in one folder.
    carrier.put("checkpoint.save_path", folder or output)
    for name, pair in table.SAVING.items():
        carrier.put(pair.pynative, carrier.take(pair.graph, saver.get(name, pair.graph_default)))
    if carrier.take("checkpoint.no_save_optim", saver.get("save_optimizer") is False):
        carrier.put("checkpoint.no_save_optim", True)


def _loading(carrier: Carrier) -> None:
    job = carrier.job
    for key in ("load_checkpoint", "resume_training", "checkpoint.load_path"):
        carrier.take(key)
    carrier.take("checkpoint.no_load_optim")
    folder = job.model_folder
    if job.load_path:
        carrier.put("checkpoint.load_path", job.load_path)
    elif folder and any(file.suffix == ".safetensors" for file in folder.files()):
        carrier.put("checkpoint.load_path", str(folder.resolve()))  # As the graph trainer does.
    carrier.put("checkpoint.no_load_optim", not job.resumes)
    if job.resumes:
        carrier.take("data_skip_steps")  # It moves into the checkpoint's count of samples.


def _clipping(carrier: Carrier, model: Model, old: Parallelism) -> None:
    kind = carrier.take("runner_wrapper.type", _WRAPPERS[0])
    if kind not in _WRAPPERS:
        carrier.lose_key("runner_wrapper.type", kind)
    # The trainer takes the pipeline's wrapper for accumulation too, and that one clips by default.
    accumulates = old.devices > 1 and carrier.job.config.count(keys.ACCUMULATION) > 1
    is_stated = bool(carrier.peek("runner_wrapper"))
    by_default = not is_stated or kind == _WRAPPERS[1] or old.pp > 1 or accumulates
    limit = carrier.take("runner_wrapper.max_grad_norm", 1.0)
    clips = carrier.take("runner_wrapper.use_clip_grad", by_default)
    carrier.put("training.max_norm", limit if clips else inf)  # 0 would zero every gradient.
    carrier.put("training.use_skip_step_on_nan", True)  # The graph trainer skips an overflow.
    scale = carrier.take("runner_wrapper.scale_sense", 1.0 if is_stated else "dynamic")
    if scale != 1 and str(model.keys.get("compute_dtype")).lower() in ("float16", "fp16"):
        carrier.lose("runner_wrapper.scale_sense", "the pynative trainer cannot scale the loss")


def _data(carrier: Carrier) -> dict[str, Any]:
    loader = shared.loader_keys(carrier, _LOADER)
    columns = carrier.take("train_dataset.input_columns")
    processes = carrier.take("train_dataset.python_multiprocessing")
    seed, data_seed = carrier.take("seed", 1), carrier.take("train_dataset.seed", 0)
    if loader.get("type") == table.MINDRECORD:
        loader = {"shuffle": True, **loader}
        if folder := loader.pop("dataset_dir", None):
            loader["dataset_files"] = folder
        if folder and not str(folder).endswith(".mindrecord"):
            reason = "the pynative trainer reads a folder's files in another order"
            carrier.lose(f"{_LOADER}.dataset_dir", reason, "list them in dataset_files")
    # There is one seed for both, and the order of the data is what has to go on.
    carrier.put("training.seed", data_seed if shared.is_shuffled(loader) else seed)
    if not shared.names_data(loader):
        # The parser needs a type even so.
        carrier.put("train_dataset.dataloader", {"type": table.MEGATRON, **loader})
        return loader
    is_megatron = loader.get("type") == table.MEGATRON
    masks = loader
    if is_megatron:
        masks = loader["config"] = dict(carrier.job.config.section(f"{_LOADER}.config"))
    if loader.get("type") != table.MINDRECORD:
        masks.setdefault("create_compressed_eod_mask", False)  # Pynative reads it unasked.
    handlers = [step.get("type") for step in loader.get("handler") or () if isinstance(step, dict)]
    if "PackingHandler" in handlers:  # As the graph trainer does.
        masks["create_attention_mask"] = True
    if masks.get("create_compressed_eod_mask"):
        columns = columns or [*_COLUMNS, "actual_seq_len"]
    elif masks.get("create_attention_mask"):
        columns = columns or [*_COLUMNS, "attention_mask"]
    carrier.put("train_dataset.dataloader", loader)
    carrier.put("train_dataset.dataloader.column_names", columns or _COLUMNS)
    carrier.put("train_dataset.dataloader.python_multiprocessing", processes)
    return loader


def _schedule(carrier: Carrier, loader: dict[str, Any], batch_size: int) -> None:
    """Carry over the schedule. The pynative trainer has one length for both it and the run."""
    config = carrier.job.config
    schedule = carrier.take_section("lr_schedule") or dict(_SCHEDULE)
    schedule.pop("total_steps", None)
    planned = max(config.count("lr_schedule.total_steps", -1, least=-1), 0)
    carrier.take(keys.EPOCHS)
    per_epoch = shared.steps_per_epoch(loader, batch_size)
    steps = per_epoch and per_epoch * config.count(keys.EPOCHS)
    if epochs := schedule.pop("warmup_epochs", None):
        carrier.lose_key("lr_schedule.warmup_epochs", epochs)
    is_constant = schedule.get("type") == "ConstantWarmUpLR" and not schedule.get("warmup_ratio")
    if steps and planned and steps != planned and not is_constant:
        carrier.lose(
            "lr_schedule.total_steps",
            f"the schedule has {planned} steps and the data {steps}, but the pynative trainer has "
            f"one length for both, which would be {planned}",
        )
    if not shared.names_data(loader):
        carrier.remarks.append(shared.NO_DATA + ("." if planned else " and training.steps."))
    elif not steps and not planned:
        carrier.lose(
            keys.EPOCHS,
            "the pynative trainer counts steps, and the YAML does not show how many an epoch has",
            "set lr_schedule.total_steps to the run's length, which the trainer logs",
        )
    carrier.put("training.steps", (steps if is_constant else planned) or steps or planned or None)
    carrier.put("lr_scheduler", schedule)


def _parallelism(carrier: Carrier, model: Model) -> None:
    carrier.put(keys.KEYS["pynative"]["mp"], 1)  # The section shows whose job it is.
    method = str(carrier.peek("parallel_config.context_parallel_algo"))
    carrier.put("parallelism.context_parallel_method", table.CONTEXT_METHODS.get(method))
    if dispatcher := table.DISPATCHERS.get(str(model.keys.get("moe_token_dispatcher_type"))):
        carrier.put("parallelism.moe_token_dispatcher_type", dispatcher)
        carrier.put("parallelism.npu_nums_per_device", model.keys.get("npu_nums_per_device"))
    # Operators have other names there, so any recomputation becomes that of whole layers.
    if any(carrier.peek(f"{keys.RECOMPUTE}.{name}") for name in ("recompute", "select_recompute")):
        last = model.sizes.layers + (model.mtp_layers or 0) - 1
        carrier.put("recompute", {"mode": "full", "full_recompute_layer": [f"0-{last}"]})


def _model(carrier: Carrier, model: Model) -> None:
    carrier.take(keys.MODEL_FOLDER)  # The pynative trainer reads no config.json.
    inherited = carrier.job.folder_keys.items()
    stated = {name: value for name, value in inherited if name not in _OF_HUGGING_FACE_ONLY}
    stated |= carrier.take_section(carrier.job.key("model"))
    if str(model.keys.get("compute_dtype")).lower() in ("float32", "fp32"):
        stated.pop("fp32_residual_connection", None)
    written = shared.model_keys(carrier, stated)
    if written.get("hidden_act") == "swiglu" and not written.get("bias_swiglu_fusion"):
        written["hidden_act"] = "silu"  # The same gate, under the name that pynative knows.
    written.pop("moe_token_dispatcher_type", None)
    written |= {"model_type": model.family.name, "architectures": model.family.architecture}
    if carrier.take("calculate_per_token_loss"):
        written["calculate_per_token_loss"] = True
    updates_bias = carrier.take(f"callbacks.{table.BIAS_UPDATER}")
    if model.holds("moe_router_enable_expert_bias") and not updates_bias:
        written["moe_router_bias_update_rate"] = 0.0  # The pynative trainer always updates it.
    carrier.put("model", written)
