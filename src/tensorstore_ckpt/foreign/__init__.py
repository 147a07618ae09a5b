"""Other libraries' formats, a module for each, listed in `formats`; model folders; the Hub."""
