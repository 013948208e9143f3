"""The pure training step and its state. `learner` holds the two equations of MoSoPI."""
