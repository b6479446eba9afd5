"""Readers for the built-in datasets, such as MNIST and CIFAR-10."""
