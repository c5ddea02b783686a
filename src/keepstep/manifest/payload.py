"""How an array's bytes pass between objects and files, so that neither knows the other."""

from collections.abc import Callable

from keepstep.manifest.schema import Box

# Either an array's own memory, in C order and little-endian, or a function that moves one
# box of it: into the given bytes when saving, and out of them when restoring.
Payload = memoryview | Callable[[Box, memoryview], None]
