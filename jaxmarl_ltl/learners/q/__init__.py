"""Q-learning, and the parts that make its variants."""
