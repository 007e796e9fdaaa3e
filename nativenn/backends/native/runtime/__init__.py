"""What every kernel runs on: an instruction set, threads, scratch memory and storage."""

__all__: list[str] = []
