"""The workloads that benchmark.py times, and their implementations."""
