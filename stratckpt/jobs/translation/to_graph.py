"""A job of the pynative trainer, as keys of the graph one. Degrees are set afterwards."""

from math import inf
from typing import Any

from stratckpt.jobs import keys
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.jobs.translation import shared, table
from stratckpt.jobs.translation.carrier import CALLBACKS, Carrier
from stratckpt.models import Model


def carry_to_graph(carrier: Carrier, model: Model, old: Parallelism, batch_size: int) -> None:
    seed = carrier.take("training.seed", 42)
    carrier.written |= {
        "seed": seed,
        "run_mode": "train",
        "use_legacy": False,
        "use_parallel": old.devices > 1,
        "load_ckpt_format": "safetensors",
        "trainer": {"type": "CausalLanguageModelingTrainer", "model_name": model.family.name},
        "context": {"mode": 0},
        CALLBACKS: [{"type": "MFLossMonitor"}],
    }
    _saving(carrier)
    _clipping(carrier)
    _optimizer(carrier)
    shared.carry(carrier, table.PAIRS)
    _schedule(carrier, _data(carrier, seed), batch_size)
    _parallelism(carrier)
    _model(carrier, model)


def _saving(carrier: Carrier) -> None:
    folder = carrier.take("checkpoint.save_path")
    carrier.put("output_dir", folder or None)
    carrier.put("checkpoint.save_path", folder or None)
    shared.carry(carrier, table.SAVING.values())
    carrier.put("checkpoint.no_save_optim", carrier.take("checkpoint.no_save_optim", False))
    path = carrier.take("checkpoint.load_path")
    carrier.put("checkpoint.load_path", path or None)
    carrier.put(
        "checkpoint.no_load_optim", bool(carrier.take("checkpoint.no_load_optim") or not path)
    )
    if carrier.take("checkpoint.enable_save", True) and folder:
        saver = {"type": "CheckpointMonitor", "checkpoint_format": "safetensors"}
        carrier.written[CALLBACKS].append(saver)


def _clipping(carrier: Carrier) -> None:
    limit = carrier.take("training.max_norm", 1.0)
    wrapper = {"type": "MFTrainOneStepCell", "scale_sense": 1.0, "use_clip_grad": limit != inf}
    carrier.put("runner_wrapper", wrapper | ({} if limit == inf else {"max_grad_norm": limit}))


def _optimizer(carrier: Carrier) -> None:
    if shared.carry_optimizer(carrier) == "AdamW":
        carrier.put("optimizer.use_fused", carrier.take("optimizer.enable_fused_opt") or None)
        return
    carrier.take("optimizer.betas")  # Muon ignores them.
    # It only keeps a norm of zero from dividing, so the two trainers' defaults count as one.
    if (eps := carrier.take("optimizer.eps", 1e-8)) not in (1e-8, table.MUON_EPSILON):
        carrier.lose_key("optimizer.eps", eps)


def _data(carrier: Carrier, seed: int) -> dict[str, Any]:
    loader = shared.loader_keys(carrier, carrier.job.key("data_loader"))
    if not shared.names_data(loader):
        carrier.written.pop("train_dataset", None)
        carrier.remarks.append(f"{shared.NO_DATA} and runner_config.epochs.")
        return loader
    columns = loader.pop("column_names", ["input_ids", "labels"])
    carrier.put("train_dataset.python_multiprocessing", loader.pop("python_multiprocessing", None))
    carrier.put(keys.KEYS["graph"]["data_loader"], {"shuffle": False, **loader})
    carrier.put("train_dataset.input_columns", columns)
    carrier.put("train_dataset.construct_args_key", columns)
    carrier.put("train_dataset.seed", seed)
    carrier.put("train_dataset_task.type", "CausalLanguageModelDataset")
    return loader


def _schedule(carrier: Carrier, loader: dict[str, Any], batch_size: int) -> None:
    carrier.take("training.steps")
    steps = carrier.job.config.count("training.steps", 1000)
    schedule = {"learning_rate": 1e-5, **carrier.take_section("lr_scheduler"), "total_steps": steps}
    carrier.put("lr_schedule", schedule if "type" in schedule else None)
    per_epoch = shared.steps_per_epoch(loader, batch_size)
    epochs = -(-steps // per_epoch) if per_epoch else 1
    carrier.put(keys.EPOCHS, epochs)
    if shared.names_data(loader) and epochs * (per_epoch or 0) != steps:
        length = f"{epochs * per_epoch} steps" if per_epoch else "one epoch"
        reason = f"the graph trainer runs whole epochs, so it would run for {length}, not {steps}"
        carrier.lose("training.steps", reason)


def _parallelism(carrier: Carrier) -> None:
    carrier.put(keys.KEYS["graph"]["mp"], 1)
    methods = {new: old for old, new in table.CONTEXT_METHODS.items()}
    method = methods.get(str(carrier.take("parallelism.context_parallel_method")).lower())
    carrier.put("parallel_config.context_parallel_algo", method)
    carrier.put(keys.PARALLEL_MODE, 1)
    carrier.put("parallel.enable_alltoall", True)
    carrier.put("parallel.strategy_ckpt_config.save_file", "./ckpt_strategy.ckpt")
    carrier.put("parallel.strategy_ckpt_config.only_trainable_params", False)
    if carrier.peek("recompute.mode", "None") != "None":
        carrier.put(f"{keys.RECOMPUTE}.recompute", True)


def _model(carrier: Carrier, model: Model) -> None:
    written = shared.model_keys(carrier, carrier.take_section("model"))
    written["architectures"] = [model.family.architecture]
    # Pynative keeps a float32 master of each narrower weight. Here the weights are the masters.
    written["params_dtype"] = "float32"
    carrier.put("calculate_per_token_loss", written.pop("calculate_per_token_loss", None))
    dispatchers = {new: old for old, new in table.DISPATCHERS.items()}
    per_device = carrier.take("parallelism.npu_nums_per_device", 8)
    if dispatcher := dispatchers.get(str(carrier.take("parallelism.moe_token_dispatcher_type"))):
        written |= {"moe_token_dispatcher_type": dispatcher, "npu_nums_per_device": per_device}
    if model.holds("moe_router_enable_expert_bias"):
        carrier.written[CALLBACKS].append({"type": table.BIAS_UPDATER})
    carrier.put(keys.KEYS["graph"]["model"], written)
