"""One rank of a checked program: `python -m pgkit.check.rank ORDER`."""

import contextlib
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path

from pgkit.check import sandbox

_GRACE_SECONDS = 60.0


def main() -> None:
    sandbox.enter()  # before torch is imported
    from pgkit.polling import polls
    from pgkit.runner.rank import run_program

    job, target, arguments, module = pickle.loads(Path(sys.argv[1]).read_bytes())

    @contextlib.contextmanager
    def observed() -> Iterator[None]:
        from pgkit.check.observing import observing  # Megatron comes from the program's path

        observer = None
        try:
            with observing(job) as observer:
                yield
        except Exception:
            # A failure after the last step is of no concern, so the others get time to finish.
            if observer and observer.has_reported:
                any(job.is_over() for _ in polls(_GRACE_SECONDS))
            raise

    job.switched().__enter__()
    run_program(target, arguments, module=module, audit=False, around=observed)


if __name__ == "__main__":
    main()
