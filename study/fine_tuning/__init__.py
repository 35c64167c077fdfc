"""The learning rate sweeps for fine-tuning: short runs on one block, and whole models."""
