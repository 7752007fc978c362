"""The kernel that quantises to FP8."""
