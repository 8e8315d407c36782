"""All that the `cuda` and `opencl` backends share, which is everything but their drivers."""
