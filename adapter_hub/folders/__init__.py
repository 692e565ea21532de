"""Reading, checking, converting and writing adapter folders. No SQL and no torch."""
