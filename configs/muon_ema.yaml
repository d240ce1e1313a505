# Muon at a constant learning rate, ending with an EMA of the weights. Of the optimizers in
# docs/time-to-loss.md, it trains the transformer fastest.
#
#   tf-optim train --config configs/muon_ema.yaml --steps 130
#
# The EMA spans about the last tenth of that run. For a longer one, raise `ema_momentum`.
version: 1
optimizer: Muon

learning_rate: 0.016
warmup_steps: 13
momentum: 0.6
use_ema: true
ema_momentum: 0.9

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
