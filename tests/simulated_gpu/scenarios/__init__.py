"""Training on TensorFlow's own GPU devices and XLA's own GPU compiler, over the simulated driver.

Each scenario is compared with the same one on the CPU, which the other tests hold to the oracle.
"""
