"""The forward pass on Blackwell. It is compiled and simulated, and has never run on hardware."""
