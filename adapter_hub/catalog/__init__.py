"""The only SQL, the file store, and the reading and checking of adapter folders. Imports no torch."""
