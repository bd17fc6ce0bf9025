"""What all algorithms share: the trainer, the batch types, state, gradients and compiling."""
