"""The `export` command. The hub writes adapters; a merge runs here, where its gigabytes are wanted."""
