"""padless in other people's training loops, and other tools' configs in padless."""
