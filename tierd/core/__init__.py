"""Words that every layer shares: block ids, errors, units and columns. Nothing here does I/O."""
