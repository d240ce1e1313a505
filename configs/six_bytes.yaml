# AdamW for a model of bfloat16 weights: with their gradients and int8 state, 6 bytes per parameter.
#
# Call `keras.mixed_precision.set_global_policy("bfloat16")` before you build the model, and give
# each BatchNormalization `dtype="mixed_bfloat16"`. docs/benchmarks.md has the measurements.
version: 1
optimizer: AdamW

learning_rate:
  schedule: CosineDecay
  initial_learning_rate: 0
  warmup_target: 2e-3  # about 1e-5 for a fine-tune
  warmup_steps: 30
  decay_steps: 270
  alpha: 0.05

beta_2: 0.99
weight_decay: 0.1
global_clipnorm: 1
state_dtype: int8

groups:
  - name: no decay
    match: '(bias|gamma|beta)$'
    weight_decay: 0
