"""The attention kernel for Hopper: `_work` deals out tiles, `_kernel` has the warp roles, `_math` the main loop."""
