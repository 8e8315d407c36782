"""Shares each FFN layer between the CPU and a GPU or NPU."""
