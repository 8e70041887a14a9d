"""Runs at the start of every Python under run.py, which puts this folder on PYTHONPATH.

It makes `simgpu` importable, and replaces PyTorch's CUDA kernels as soon as `torch` has been imported.
"""

import importlib
import importlib.machinery
import os
import sys

TESTS = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


class Finder:
    def find_spec(self, name, path, target=None):
        if name == "simgpu":
            return importlib.machinery.PathFinder.find_spec(name, [TESTS])
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None:
            install_kernels_after(spec.loader)
        return spec


def install_kernels_after(loader):
    import_torch = loader.exec_module

    def exec_module(module):
        import_torch(module)
        importlib.import_module("simgpu.kernels").install()

    loader.exec_module = exec_module


# Hooks that are there already, such as Roundel's, ask the finders after them.
sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), Finder())
