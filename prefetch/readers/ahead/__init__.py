"""Reads the files of the coming samples into the page cache. It is only ever a hint, and runs no code of the user's."""
