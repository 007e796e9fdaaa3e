"""nativenn beside its peers. Run with ``make bench``; docs/performance.md has the method."""
