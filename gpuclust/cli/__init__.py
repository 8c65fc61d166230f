"""The ``gpuclust`` command."""

import gc

from gpuclust.cli._app import app


def main() -> None:
    try:
        app(prog_name="gpuclust")
    finally:
        gc.freeze()  # skips the garbage collection at interpreter exit, which takes 0.3 s
