"""Loading and saving stock models."""
