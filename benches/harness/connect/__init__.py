"""The connector benchmark."""
