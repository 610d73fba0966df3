"""What every package needs: settings, randomness, batching, devices and storage."""
