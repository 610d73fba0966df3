"""Nash-Q: stage games, and a table or networks of their payoffs."""
