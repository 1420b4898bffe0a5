"""The processor and system that a kernel is made for."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from numba.core.registry import cpu_target

from ofg.backends.loops.ir.tuning import TUNINGS, Tuning


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def register_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def tuning(self) -> Tuning:
        return TUNINGS[self.register_bytes]

    @property
    def has_fma(self) -> bool:
        return self.has("fma") or self.triple.startswith(("aarch64", "arm64"))

    def machine(self) -> Any:
        """A new LLVM target machine. Numba's large code model would cost loops with many constants up to 25%."""
        # On Windows too objects are ELF, as Numba's are. COFF shares constants between objects, which may be far apart.
        triple = self.triple + "-elf" * ("windows" in self.triple)
        return llvm.Target.from_triple(triple).create_target_machine(
            self.cpu, self.features, opt=2, reloc="pic", codemodel="small", jit=True
        )


@cache
def host_target() -> Target:
    """This machine, as Numba sees it, so that `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` count."""
    return Target(*cpu_target.target_context.codegen().magic_tuple())
