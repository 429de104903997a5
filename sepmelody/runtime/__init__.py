"""Devices, threads, JIT compilation, paths and hashes."""
