"""Dense layers, losses, the optimizer, the training loop and job scheduling."""
