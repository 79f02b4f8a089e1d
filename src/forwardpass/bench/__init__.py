"""Speed and memory, measured through the real engine and against other engines."""
