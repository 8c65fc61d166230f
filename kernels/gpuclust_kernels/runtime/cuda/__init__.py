"""The CUDA target: the compiler, the launcher and the warp and PTX primitives."""
