"""Run folders: planning, training into them, and reading them."""
