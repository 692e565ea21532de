"""The only Litestar code. One file for each dialect; wire structs never leave this package."""
