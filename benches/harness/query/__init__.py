"""The query benchmark."""
