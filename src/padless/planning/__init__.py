"""Examples to pieces, pieces to steps, steps to micro-batches. Pure NumPy."""
