"""PPO, and the parts that make its variants."""
