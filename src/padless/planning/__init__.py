"""Examples to sequences, sequences to steps, steps to micro-batches. Pure NumPy."""
