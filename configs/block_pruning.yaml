# Block pruning: each 16 x 16 block of the transformer's matrices gets a gate. The optimizer leaves
# a closed block alone: no update, no decay, and no share in the gradient's norm.
#
#   tf-optim train --config configs/block_pruning.yaml --sparsity 0.75
#
# That command closes blocks in the middle third of its run. A config describes only the optimizer,
# so in a program of your own every gate stays open until a callback closes it:
#
#   model.fit(..., callbacks=[tf_optim.sparsity.Pruning(0.75, begin=300, end=600)])
version: 1
optimizer: AdamW

# The rate is still well above 0 when pruning ends, so that the remaining blocks can adapt.
learning_rate:
  schedule: CosineDecay
  initial_learning_rate: 0
  warmup_target: 4e-3
  warmup_steps: 100
  decay_steps: 800
  alpha: 0.1

beta_2: 0.99
weight_decay: 0.1  # shrinks the blocks that the loss does not need, which are then closed first
global_clipnorm: 1

groups:
  # The embeddings and the head stay dense.
  - name: pruned
    match: '^block_\d+/.*/kernel$'
    gate_block: [16, 16]
  - name: no decay
    match: 'bias$|norm/'
    weight_decay: 0
