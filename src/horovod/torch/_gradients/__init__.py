"""Reducing gradients on behalf of DistributedOptimizer."""
