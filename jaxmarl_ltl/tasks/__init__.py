"""From a task file to a game and a learner."""
