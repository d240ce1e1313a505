# Muon for the matrices, and AdamW for the rest, as benchmarks/time_to_loss.py tunes them.
#
#   tf-optim train --config configs/muon.yaml --steps 300
#
# For a run of another length, make `warmup_steps` and `decay_steps` add up to it.
version: 1
optimizer: Muon

learning_rate:
  schedule: CosineDecay
  initial_learning_rate: 0
  warmup_target: 0.016  # 0.032 for the MLP
  warmup_steps: 30
  decay_steps: 270
  alpha: 0.05

momentum: 0.8
weight_decay: 0.1       # of the matrices
adam_weight_decay: 0.1  # of the rest
adam_beta_2: 0.99
global_clipnorm: 1

# Biases, gains and embeddings get AdamW by their role. The output layer has to be named.
exclude_layers: ['(^|/)head/']

groups:
  - name: no decay
    match: '(bias|gamma|beta)$'
    weight_decay: 0
