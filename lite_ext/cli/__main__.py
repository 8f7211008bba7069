"""The entry point of the `lite-ext` process."""

import gc
import sys

from lite_ext.cli import main

# The imports allocate many long-lived objects. At the default threshold, garbage collections during
# them and at exit would take a third of a short command's time.
_GC_THRESHOLD = 100_000


def run_cli() -> None:
    gc.set_threshold(_GC_THRESHOLD)
    if sys.version_info >= (3, 15):  # A command then loads only the modules that it uses.
        sys.set_lazy_imports_filter(lambda importer, *_: str(importer).startswith("lite_ext."))
        sys.set_lazy_imports("all")
    exit_code = main()
    gc.freeze()
    sys.exit(exit_code)


if __name__ == "__main__":
    run_cli()
