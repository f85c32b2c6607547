"""Convolution and its gradients, in four steps: `choose` a method, `plan` its tasks, `pack` and `run`."""
