"""Each API as a translation: its body to the one `Request`, and the results back. No HTTP here."""
