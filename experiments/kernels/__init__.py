"""Fused Pallas kernels for Hopper GPUs, which keep the N×K responses out of device memory."""
