"""The forwardpass command."""
