"""What every kernel runs on: an instruction set, threads, scratch memory and storage.

Kernels keep to these rules:

- Data stays on the core that wrote it where it can, so products are split by rows and sums by
  samples. A small product takes as many threads as an element-wise kernel on its rows would.
  Threads that write to neighbouring parts of one row slow each other by up to a third.
- A tall product offers the pool as many slices as it has chunks, so that fast cores can take more,
  and joins the slices that fall into one chunk.
- Tiles prefetch what has left the caches, such as a tensor that the forward pass saved. Each takes
  a few cache lines, since a burst would stall.
- Scratch memory is allocated before a parallel loop starts. Its size follows the layer and not the
  batch, except for Winograd's shared spectra, which have a limit for each thread.

A waiting thread polls before it sleeps. Sleeping at once would cost a small network's step a tenth
or more.
"""

from nativenn._installation import require_compiled

require_compiled(f"{__name__}._engine")
