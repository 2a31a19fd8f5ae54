"""From files to a store of examples: readers, encoding, the store, and preparing, in that order."""
