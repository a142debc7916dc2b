"""From a `Model` to one flat negative log posterior."""
