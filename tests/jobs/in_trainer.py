"""in_trainer.py ORACLE_FOLDER JOB.yaml...: whether MindFormers launches each job.

It runs in MindFormers' interpreter, imports once and forks for each job. JOB.verdict gets nothing
if the job launches, and else the trainer's error. A job's name ends in its number of devices.

A graph job launches if its last rank gets through MindSpore's parallel pass. hyper-parallel cannot
be installed, so a pynative job goes only through the trainer's checks of keys, batch and degrees.
"""

import os
import signal
import sys
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, sys.argv[1])
import compile_job  # noqa: E402

SECONDS_EACH = 900


def launch_graph(job, devices):
    mindspore, step, batch, _ = compile_job.train_step(job, devices - 1, devices)
    saved = Path("saved_strategy.ckpt").resolve()
    utils = sys.modules["mindspore.parallel._utils"]
    make_operator = utils._get_python_op

    def stop_once_saved():
        """The passes after the parallel one need a device."""
        if saved.exists():
            finish(job, "")

    def watch(*given):
        stop_once_saved()
        return make_operator(*given)

    utils._get_python_op = watch
    mindspore.set_auto_parallel_context(strategy_ckpt_config={"save_file": str(saved)})
    try:
        step.compile(*batch)
    finally:
        stop_once_saved()


def launch_pynative(job, devices):
    from mindformers.pynative.config import TrainConfig
    from mindformers.pynative.distributed import context_parallel
    from mindformers.pynative.distributed.parallel_dims import ParallelDims
    from mindformers.pynative.distributed.pipeline_parallel import PpLayerSetting
    from mindformers.pynative.trainer.trainer import Trainer

    trainer = Trainer.__new__(Trainer)
    config = trainer.config = TrainConfig.load_from_yaml(str(job))
    trainer.world_size, trainer.is_inference = devices, False
    trainer.global_batch_size = config.training.global_batch_size
    trainer.dynamic_batch_enabled = config.training.rampup_batch_size is not None
    trainer._compute_data_parallel_size()
    degrees = config.parallelism
    ParallelDims.from_config(degrees, devices)
    if degrees.pipeline_parallel > 1:
        PpLayerSetting(config.model.num_hidden_layers, degrees)
    if (cp := degrees.context_parallel) > 1:
        method = degrees.context_parallel_method
        context_parallel._validate_cp_method(method, cp, degrees.ulysses_degree_in_cp)


def finish(job, verdict):
    job.with_suffix(".verdict").write_text(verdict)
    os._exit(0)


def judge(job, folder):
    signal.alarm(SECONDS_EACH)
    os.chdir(folder)
    launch = launch_pynative if "\nparallelism:" in job.read_text() else launch_graph
    try:
        launch(job, int(job.stem.rpartition("_")[2]))
    except Exception as error:
        finish(job, f"{type(error).__name__}: {error}"[:2000])
    finish(job, "")


if __name__ == "__main__":
    from tempfile import TemporaryDirectory

    jobs = [Path(name).resolve() for name in sys.argv[2:]]
    compile_job.import_mindformers()
    for job in jobs:
        with TemporaryDirectory() as folder:
            os.waitpid(compile_job.fork(os.devnull, judge, job, folder), 0)
