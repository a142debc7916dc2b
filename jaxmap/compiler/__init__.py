"""Tracing, analysing and rewriting jaxprs, and handing them to XLA. Nothing here knows any statistics."""
