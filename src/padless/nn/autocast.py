"""The type in which products are being computed."""

import torch


def computing_dtype(device: torch.device, otherwise: torch.dtype) -> torch.dtype:
    """Return autocast's type on this device, or `otherwise` where autocast is off."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else otherwise
