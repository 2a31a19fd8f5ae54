"""A planned step as each rank's micro-batches of tensors. torch begins here."""
