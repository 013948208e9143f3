"""Running a batch of runs on devices: layout, memory, compilation and evaluation."""
