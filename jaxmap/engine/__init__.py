"""Running many problems: lanes within a chunk, and chunks over workers."""
