"""The one training loop: chunks, their layout on devices, and stopping."""
