"""What every kernel runs on: an instruction set, threads, scratch memory and storage."""

from nativenn._installation import require_compiled

require_compiled(f"{__name__}._engine")
