"""The HTTP protocols and the chat page."""
