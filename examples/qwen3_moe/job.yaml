# A tiny Qwen3-MoE on eight nodes of four devices.
run_mode: train
use_parallel: True
use_legacy: False

checkpoint:
  prefix: tiny
  save_remove_redundancy: True

runner_config:
  batch_size: 1
  gradient_accumulation_steps: 6

parallel_config:
  data_parallel: &dp 8  # one replica on each node
  model_parallel: 4
  expert_parallel: 8
  use_seq_parallel: True

parallel:
  parallel_mode: 1
  full_batch: False
  dataset_strategy: [[*dp, 1], [*dp, 1], [*dp, 1], [*dp, 1]]
  enable_alltoall: True

optimizer:
  type: AdamW

model:
  model_config:
    model_type: qwen3_moe
    num_hidden_layers: 2
    vocab_size: 32
    hidden_size: 8
    num_attention_heads: 4
    num_key_value_heads: 4
    head_dim: 2
    num_experts: 8
    num_experts_per_tok: 2
    moe_intermediate_size: 4
    params_dtype: float32
